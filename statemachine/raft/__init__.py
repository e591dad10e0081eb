"""The engine: PySyncObj, hardened, with its log and snapshots. No other package imports pysyncobj."""
