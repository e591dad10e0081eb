"""Watches configuration in the cluster. Run this, then run `raftctl kv put config/rate 20` in another terminal."""

import statemachine as sm


def rate(config: sm.Mirror) -> int:
    """Return the current rate. A mirror is read locally, so a request handler can call this for every request."""
    return int(config.get("config/rate", b"10"))


def main() -> None:
    with sm.connect() as cluster:
        print("The rate starts at", rate(cluster.kv.mirror("config/")), flush=True)
        for change in cluster.kv.watch("config/"):
            print(change.key, "was deleted" if change.value is None else f"is {change.value.decode()}", flush=True)


if __name__ == "__main__":
    main()
