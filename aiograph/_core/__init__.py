"""Where a thread stands, as one immutable value, and every change to it, as a pure function.

Nothing here waits, keeps state or touches storage. Read it in this order: `wiring`, `position`, `step`,
`questions`, `edits`.
"""
