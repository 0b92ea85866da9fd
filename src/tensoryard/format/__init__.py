"""Parts, manifests, checksums and value encoding, as docs/format.md specifies them. Internal.

Other packages import from the modules directly.
"""
