"""Where a server is, and the key that it wants."""

import ipaddress
import os
import re
from collections.abc import Sequence

import httpx

from jaxdraft.errors import UserError

KEY_VARIABLE = "VLLM_API_KEY"


def distinct_endpoints(given: Sequence[str]) -> list[str]:
    """One text may list several, with spaces or commas. A comma before an `@` is part of a password."""
    listed = [part for text in given for part in re.split(r"\s|,(?![^/]*@)", text) if part]
    return list({root_url(endpoint): endpoint for endpoint in listed or given}.values())


def root_url(endpoint: str) -> httpx.URL:
    try:
        url = httpx.URL(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or (url.port or 0) > 65535:
        # It is not quoted, since nothing tells which part of a malformed address is a password.
        raise UserError("--vllm-endpoint must be an address like http://127.0.0.1:8000, with no query.")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return url.copy_with(path=path + "/", fragment=None)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # vLLM logs its address as 0.0.0.0.


def authorization() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that a key cannot have.")
    return {"Authorization": f"Bearer {key}"} if key else {}
