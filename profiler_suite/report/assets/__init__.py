"""The page's template, style and scripts."""

import base64
import hashlib
from pathlib import Path


def asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def script_hash() -> str:
    """Return the hash by which a content security policy names the page's only script."""
    return base64.b64encode(hashlib.sha256(asset("report.js").encode()).digest()).decode()
