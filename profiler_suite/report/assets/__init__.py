"""The page's template, style and scripts."""

import base64
import hashlib
from pathlib import Path


def asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def script_hash() -> str:
    """Of the page's only script. A content security policy names it by this."""
    return base64.b64encode(hashlib.sha256(asset("report.js").encode()).digest()).decode()
