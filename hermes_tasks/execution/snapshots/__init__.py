"""The worker's side of `snapshot`, `snapshots`, `changes`, `restore` and `fork`.

Another worker can take any of them over by running it again. A snapshot's id is derived from its call, and a
fork's session is recognised by its token, so that neither is made twice.
"""
