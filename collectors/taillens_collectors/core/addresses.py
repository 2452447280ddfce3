"""A server's address, as a user types it."""

import httpx


def http_url(text: str) -> httpx.URL | None:
    """The scheme may be left out. Returns None if the text is not an address."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535
    except (httpx.InvalidURL, UnicodeError):
        return None
    return url if valid else None
