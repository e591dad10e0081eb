"""Removes the cluster's own kinds of secret from text that is about to be shown or logged."""

import re

_SECRETS = re.compile(
    r"""
      (?P<key>-----BEGIN[ A-Z]*PRIVATE[ ]KEY-----.*?(?:-----END[ A-Z]*PRIVATE[ ]KEY-----|\Z))
    | (?P<code>(?i:rc\d+-[a-z2-7]{33,}))
    | (?P<token>(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w.-]+ | rct1_[0-9a-f]{4,})
    """,
    re.VERBOSE | re.DOTALL,
)
"""Matches the secrets to redact. A join code's first 32 characters are the CA's fingerprint, which is no secret."""
_REPLACEMENTS = {"key": "[private key]", "code": "[join code]", "token": "[token]"}


def redact(text: str) -> str:
    """Replace private keys, join codes, users' tokens and JSON Web Tokens, even if only their beginning is there."""
    return _SECRETS.sub(lambda found: _REPLACEMENTS[found.lastgroup or ""], text)
