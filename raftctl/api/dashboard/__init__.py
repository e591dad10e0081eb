"""The dashboard: pages that are rendered on the server, and that a small script keeps up to date.

Every page is read with the visitor's own client, so the gateway decides what it may show. Templates escape all values,
and no template marks one as safe. Read `pages.py` first, and then `static/live.js`.
"""
