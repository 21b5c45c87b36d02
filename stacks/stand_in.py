"""Makes this interpreter report a package as installed, with no code behind it: `stand_in.py NAME VERSION`."""

import sys
import sysconfig
from pathlib import Path

name, version = sys.argv[1:]
folder = Path(sysconfig.get_path("purelib"), f"{name}-{version}.dist-info")
folder.mkdir(exist_ok=True)
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
(folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")
