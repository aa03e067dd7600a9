"""Prints, as one line of JSON, where this interpreter is and where its modules are."""

import sys

# The working folder is not the environment's, and its modules must not stand in for those below.
sys.path[:] = [folder for folder in sys.path if folder]

import glob  # noqa: E402
import json  # noqa: E402
import site  # noqa: E402
from urllib.parse import unquote, urlparse  # noqa: E402

folders = list(sys.path)
for folder in sys.path:
    for path in sorted(glob.glob(glob.escape(folder) + "/*.dist-info/direct_url.json")):
        with open(path, "rb") as file:
            origin = json.load(file)
        if origin.get("dir_info", {}).get("editable"):
            folders.append(unquote(urlparse(origin["url"]).path))

description = {
    "executable": sys.executable,
    "prefixes": [sys.prefix, sys.base_prefix],
    "module_folders": folders,
    "user_base": site.USER_BASE if site.USER_SITE in sys.path else None,
}
print("\n" + json.dumps(description))
