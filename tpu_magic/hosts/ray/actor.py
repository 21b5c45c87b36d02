"""Defines the actor that Ray starts on each host, and packs our code for it, so that a host needs no install."""

import functools
import importlib.util
import io
import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

# A host's own copy of one of these goes first.
_DEPENDENCIES = ("cloudpickle", "packaging", "psutil", "wrapt")
# A killed actor removes nothing. This waits for the end of its pipe, as a process that is no child of the actor's.
_CLEANER = 'exec 3<&0; (read _ <&3; sleep 1; rm -rf "$0") &'


@functools.cache
def bundle() -> bytes:
    """Returns a zip archive of tpu_magic and its dependencies."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in ("tpu_magic", *_DEPENDENCIES):
            spec = importlib.util.find_spec(name)
            assert spec and spec.origin
            folder, target = Path(spec.origin).parent, Path("site-packages" if name in _DEPENDENCIES else "own", name)
            for file in folder.rglob("*"):
                if file.suffix in (".py", ".so"):
                    archive.write(file, target / file.relative_to(folder))
    return packed.getvalue()


def actor_class() -> type:
    """Returns the actor's class, which is local so that it is pickled whole.

    Requests and answers are bytes, since a `ray://` server has none of our classes.
    """

    class TpuMagicHost:
        """Holds a `HostAgent`."""

        def boot(self, code: bytes) -> None:
            folder = tempfile.mkdtemp(prefix="tpu-pod-")
            quiet = subprocess.DEVNULL
            self._cleaner = subprocess.Popen(
                ["sh", "-c", _CLEANER, folder],
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
            self._cleaner.wait()
            zipfile.ZipFile(io.BytesIO(code)).extractall(folder)
            sys.path[:] = [os.path.join(folder, "own"), *sys.path, os.path.join(folder, "site-packages")]
            self._agent = importlib.import_module("tpu_magic.hosts.ray.host_agent").HostAgent(folder)

        def meet(self, host: int, peers: list[Any]) -> None:
            self._agent.meet(host, peers)

        def call(self, request: bytes, *blobs: bytes) -> bytes:
            try:
                return pickle.dumps((self._agent.answer(*pickle.loads(request), *blobs), None))
            except Exception as error:  # the driver raises it
                return pickle.dumps((None, error))

    return TpuMagicHost
