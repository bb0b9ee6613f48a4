"""`save` and `load` with URLs. S3 is a real server, moto's, on loopback."""

import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import fsspec
import pytest
import torch

import instep
from support.failures import kill_self
from support.ranks import DIED, alone, assert_raised, assert_same_bits, launch, net, run

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.timeout(90)]
SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def in_a_folder_that_stays_empty(in_a_folder):
    yield
    assert not [name for name in os.listdir() if ":" in name]


def ask(url, method, body=b""):
    request = urllib.request.Request(url, body, {"Content-Type": "text/plain"}, method=method)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).read()


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("s3fs")  # once here is quicker than once in each rank
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or "proxy" in name.lower()]:
            patch.delenv(name)
        settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "EC2_METADATA_DISABLED": "true"}
        settings |= {"DEFAULT_REGION": "us-east-1", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", SERVER], text=True, **pipes) as process:
            try:
                port = next(line for line in process.stdout if line.strip().isdigit()).strip()
                # A name, since it is looked up in a thread pool, which Python shuts down early at its end.
                patch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{port}")
                ask(f"http://127.0.0.1:{port}/bucket", "PUT")
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


@pytest.mark.parametrize("folder", ["s3://bucket/runs", "memory://runs", "file://{}/runs"])
def test_a_run_resumes_from_a_url(folder, tmp_path, request):
    if folder.startswith("s3"):
        request.getfixturevalue("server")
    url = f"{folder.format(tmp_path)}/run.pt"

    def scenario(job):
        model, other = instep.replicate(net()), instep.replicate(net())
        assert instep.load(url, missing_ok=True, step=0) == {"step": 0}
        with pytest.raises(FileNotFoundError, match="missing_ok"):
            instep.load(url)
        for step, wait in enumerate([True, False]):
            instep.save(url, wait=wait, model=job.train(model), step=step)
            assert instep.load(url, model=other) == {"step": step}
            assert_same_bits(other.state_dict(), model.state_dict())
        if job.rank == 0:
            system, name = fsspec.core.url_to_fs(url)
            assert system.ls(os.path.dirname(name), detail=False) == [name]

    run(scenario)


@pytest.mark.parametrize(
    ("url", "how"), [("s3://bucket/cut.pt", "kill"), ("s3://bucket/cut.pt", "error"), ("memory://cut.pt", "error")]
)
def test_an_upload_that_is_cut_off_leaves_the_former_file_whole(url, how, server):
    def scenario(_):
        instep.save(url, step=1)
        system, name = fsspec.core.url_to_fs(url)
        system.default_block_size = 5 << 20  # so that a part has arrived by then
        with system.open(name, "rb") as file:
            kind, write = type(file), type(file).write

        def cut_off(file, chunk):
            if file.tell() > 6 << 20:
                if how == "kill":
                    kill_self()
                raise ConnectionError("reset")
            return write(file, chunk)

        kind.write = cut_off
        with pytest.raises(OSError, match=r"(?s)reset.*former file is whole"):
            instep.save(url, step=2, large=[torch.zeros(1 << 17) for _ in range(8)])
        return instep.load(url), [each for each in system.ls(os.path.dirname(name), detail=False) if "partial" in each]

    if how == "kill":
        assert launch(scenario, 1) == [DIED]
        assert b"cut.pt" in ask(f"{server}/bucket?uploads", "GET")
        assert alone(lambda _: instep.load(url)) == {"step": 1}
    else:
        assert alone(scenario) == ({"step": 1}, [])


def test_a_refused_login_is_no_missing_file(server):
    ask(f"{server}/moto-api/reset-auth", "POST", b"0")  # from now on it checks the credentials
    try:
        results = launch(lambda _: instep.load("s3://bucket/absent.pt", missing_ok=True))
    finally:
        ask(f"{server}/moto-api/reset-auth", "POST", b"inf")
    assert_raised(results, OSError, "PermissionError", "credentials")
    assert not any(issubclass(result.kind, FileNotFoundError) for result in results)


def test_a_missing_bucket_is_no_missing_file(server):
    assert_raised(launch(lambda _: instep.load("s3://absent/run.pt", missing_ok=True)), OSError, "no bucket absent")


def test_urls_that_cannot_work_are_refused_at_once():
    def scenario(_):
        fsspec.register_implementation("absent", "absent_driver.FileSystem", errtxt="Install absent_driver")
        for url, phrase in [
            ("absent://bucket/run.pt", "Install absent_driver"),
            ("misspelt://bucket/run.pt", "no working driver"),
            (Path("memory://bucket/run.pt"), "lost a slash"),
        ]:
            with pytest.raises(instep.InstepError, match=phrase):
                instep.load(url, missing_ok=True)
            with pytest.raises(instep.InstepError, match=phrase):
                instep.save(url, wait=False)

    run(scenario)


@pytest.mark.slow
def test_the_programs_end_waits_for_an_upload(server):
    program = "import instep; instep.save('s3://bucket/last.pt', wait=False, step=7)"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=80)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert alone(lambda _: instep.load("s3://bucket/last.pt")) == {"step": 7}
