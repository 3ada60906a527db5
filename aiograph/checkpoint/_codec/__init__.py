"""Values to bytes and back.

A value's *code* is MessagePack, with an extension type for whatever MessagePack would flatten. Code that
grows past a few lines' worth is moved into a *piece* and replaced by the piece's number. Equal pieces of a
thread are stored once, and long collections and strings are cut where their content says so. That is the
whole delta scheme: two versions of a value share every piece that the change did not touch.
"""
