"""Uploads and downloads a checkpoint at a URL, through fsspec."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import fsspec

from instep._utils.errors import ArgumentError, InstepError, first_line

# These have buckets, and show an object only once its upload is committed.
_OBJECT_STORES = {"s3", "gs"}


class RemoteError(InstepError, OSError):
    """A URL could not be read or written."""


def is_url(path: str) -> bool:
    return re.match(r"[\w+.:-]+://", path) is not None


def normalised(path: str) -> str:
    """Turn the URL of a local file into its path, and refuse a URL that would be taken for a local folder."""
    if path.startswith(("file://", "local://")):
        return str(fsspec.core.strip_protocol(path))
    if (found := re.match(r"(\w+):/[^/]", path)) and found[1] in fsspec.available_protocols():
        raise ArgumentError(
            f"{path} looks like a URL that has lost a slash, as it does in a pathlib.Path.\n"
            f"Pass it as a string that starts with {found[1]}://. For a local folder of that name, put ./ in front."
        )
    return path


def locate(url: str) -> tuple[Any, str]:
    """Return fsspec's file system, and the file's name in it."""
    with _as_remote_errors():
        try:
            system, name = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise RemoteError(
                f"fsspec has no working driver for this URL ({first_line(error)}).\nCheck the URL, and install its "
                "driver: `pip install s3fs` for s3://, gcsfs for gs://, or adlfs for az://."
            ) from error
    return system, name


def _is_object_store(system: Any) -> bool:
    return not _OBJECT_STORES.isdisjoint([system.protocol] if isinstance(system.protocol, str) else system.protocol)


@contextlib.contextmanager
def _as_remote_errors() -> Iterator[None]:
    """Turn a driver's own errors into `RemoteError`, so that none can pass for a missing file."""
    try:
        yield
    except InstepError:
        raise
    except Exception as error:
        raise RemoteError(
            f"the transfer failed ({first_line(error)}).\nCheck the URL, the network, and the credentials on rank "
            "0's host and what they permit."
        ) from error


def upload(url: str, dump: Callable[[Any], None], before_replacing: Callable[[], None]) -> None:
    """Replace the file with what `dump` writes, only once all of that has arrived."""
    system, name = locate(url)
    with _as_remote_errors(), contextlib.ExitStack() as on_failure:
        if _is_object_store(system):
            file = system.open(name, "wb", autocommit=False)
            on_failure.callback(_ignore_errors, file.discard)
            with file:
                dump(file)
            before_replacing()
            file.commit()
        else:
            folder, base = posixpath.split(name)
            partial = posixpath.join(folder, f".{base}.{os.urandom(4).hex()}.partial")
            _ignore_errors(system.makedirs, folder, exist_ok=True)  # not every system has folders
            if system.isdir(name):  # `mv` would put the file inside it
                raise ArgumentError(f"{url} is no regular file.\nPass the name of a file.")
            on_failure.callback(_ignore_errors, system.rm_file, partial)
            with system.open(partial, "wb") as file:
                dump(file)
            before_replacing()
            system.mv(partial, name)
        on_failure.pop_all()


def _ignore_errors(call: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(Exception):  # another error will say more
        call(*args, **kwargs)


@contextlib.contextmanager
def downloaded(url: str) -> Iterator[str]:
    """Yield the path of a local copy, so that what is checked is what is loaded. If the file is missing, so is that."""
    system, name = locate(url)
    with tempfile.TemporaryDirectory(prefix="instep-") as folder:
        with _as_remote_errors():
            try:
                # Not `exists` or `open`: some drivers answer those with "not found" when the login is refused.
                system.get_file(name, os.path.join(folder, "copy"))
            except FileNotFoundError:
                _refuse_missing_bucket(system, name)
        yield os.path.join(folder, "copy")


def _refuse_missing_bucket(system: Any, name: str) -> None:
    """Raise if the file's bucket does not exist, since a run that started afresh there could never be saved."""
    if _is_object_store(system):
        bucket = name.partition("/")[0]
        try:
            system.info(bucket)
        except FileNotFoundError as error:
            raise RemoteError(f"there is no bucket {bucket}.\nCheck its name, or create it.") from error
        except OSError:  # the credentials may reach only one folder of it
            pass
