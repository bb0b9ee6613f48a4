"""Makes a path safe for the change that the script is about to make. The caller holds the lock."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from pathlib import Path

from instep._check.files.store import Record, Store, fresh_name


def _identity(path: str) -> str:
    facts = os.lstat(path)
    return f"{facts.st_dev}-{facts.st_ino}"


def is_a_cache(path: str) -> bool:
    """Downloads and compiled code are dear to make again, and other programs share them."""
    shared = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    torch_home, hf_home = os.getenv("TORCH_HOME", f"{shared}/torch"), os.getenv("HF_HOME", f"{shared}/huggingface")
    roots = [f"{torch_home}/hub", f"{shared}/matplotlib", f"{shared}/torch_extensions"]
    roots += [f"{hf_home}/{name}" for name in ("hub", "datasets", "modules", "xet")]
    for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        roots += filter(None, [os.getenv(name)])
    if any(part == "__pycache__" or part.startswith(("torchinductor_", ".triton")) for part in Path(path).parts):
        return True
    caches = map(os.path.realpath, roots)
    return any(Path(path).is_relative_to(cache) and not Path.cwd().is_relative_to(cache) for cache in caches)


class Keeper:
    """If a method fails, so does the script's own call, and nothing is lost."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._temporaries: set[str] = set()

    def note_temporary(self, path: str) -> None:
        """Leave out what `tempfile` makes in the system's folder, as compilers do. It is nobody's data."""
        if Path(path).parent == self._store.folder.parent:
            self._temporaries.add(path)

    def covers(self, path: str) -> bool:
        if self._store.name in Path(path).parts:
            raise PermissionError(f"instep check keeps your files in {path}, so the script may not change it")
        is_temporary = any(str(each) in self._temporaries for each in (path, *Path(path).parents))
        return not (is_temporary or Path(path).is_relative_to(self._store.folder) or is_a_cache(path))

    def before_making(self, path: str) -> None:
        if not os.path.lexists(path) and os.path.isdir(os.path.dirname(path)):
            self._record(Record(path))

    def before_removing(self, path: str) -> None:
        if not os.path.lexists(path) or not self.covers(path):
            return
        if stat.S_ISDIR(mode := os.lstat(path).st_mode):
            self._record(Record(path, folder_mode=stat.S_IMODE(mode)))
            return
        # Even at a path that the script has made, another program may have written since.
        is_first = not self._store.has("records", path)
        kept = fresh_name(self._store.place_for(path) / ("originals" if is_first else "replaced"), path)
        try:
            os.link(path, kept, follow_symlinks=False)
        except OSError:  # not every file system has hard links
            shutil.copy2(path, kept, follow_symlinks=False)
        self._record(Record(path, original=str(kept)))

    def before_moving(self, source: str, target: str | None) -> None:
        """Keep the source with all that is in it. Without a target, it is about to be deleted."""
        if not os.path.lexists(source) or source == target:
            return
        if target is not None:
            if not os.path.isdir(os.path.dirname(target)):
                return
            self.before_removing(target)
        for path in [Path(source), *(() if os.path.islink(source) else Path(source).rglob("*"))]:
            self.before_removing(str(path))
            if target is not None and not os.path.lexists(new := target / path.relative_to(source)):
                self._record(Record(str(new)))

    def before_writing(self, path: str, truncates: bool) -> None:
        """Put a new file in the place of one whose bytes would be lost."""
        if not os.path.isfile(path) or not os.access(path, os.W_OK):
            return
        if not self._belongs_to_another(path) and not (truncates and os.path.getsize(path) and self.covers(path)):
            return
        self.before_removing(path)
        descriptor, new = tempfile.mkstemp(dir=os.path.dirname(path))
        os.close(descriptor)
        shutil.copymode(path, new)
        if not truncates:
            shutil.copyfile(self.stand_in(path) or path, new)
        self.note_own(new)
        os.replace(new, path)

    def stand_in(self, path: str, make: bool = False) -> str | None:
        """Give the copy that the script uses for a file that it updates. Others go on using the file itself."""
        if not os.path.isfile(path):
            return None
        copy = self._store.folder / f"stand-in-{_identity(path)}"
        if make and not copy.exists() and os.access(path, os.W_OK) and self._belongs_to_another(path):
            os.open(path, os.O_RDONLY)  # while it is open, no other file can get its identity
            shutil.copyfile(path, copy.with_suffix(".part"))
            copy.with_suffix(".part").replace(copy)
        return str(copy) if copy.exists() else None

    def note_own(self, path: str) -> None:
        """The script has made this file, and so may write to it, under any name."""
        if self.covers(path):
            self._store.add("own", _identity(path))

    def _belongs_to_another(self, path: str) -> bool:
        # A file of the user's that was moved to a temporary folder has a second name, in the store.
        return (self.covers(path) or os.stat(path).st_nlink > 1) and not self._store.has("own", _identity(path))

    def _record(self, record: Record) -> None:
        if self.covers(record.path) and not self._store.has("records", record.path):
            self._store.add("records", record.path, record)
