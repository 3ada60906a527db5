"""The server's own storage, beside the saver's: who owns each thread, the queue of runs, and their events.

Every process that serves one database shares its ledger, and learns of the others only through it. The
modules here hold plain functions of portable SQL, which run as jobs of a `Database`.
"""
