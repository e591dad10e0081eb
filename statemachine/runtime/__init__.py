"""Building blocks for asyncio, threads, files and logging, which all the higher layers share.

Nothing here knows about Raft or the cluster. This folder may import only `kernel`. Read `concurrency.py` first: almost
every background task in the project is started and stopped with its functions.
"""
