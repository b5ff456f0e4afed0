"""The one hash behind every name that must be equal in all processes: of kernels, graphs and cache entries."""

import hashlib


def digest(*parts: str | bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.hexdigest()[:40]
