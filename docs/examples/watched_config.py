"""Configuration that follows the cluster. Run it, and in another terminal `raftctl kv put config/rate 20`."""

import statemachine as sm


def rate(config: sm.Mirror) -> int:
    """Reading a mirror costs no request, so a request handler may do it every time."""
    return int(config.get("config/rate", b"10"))


def main() -> None:
    with sm.connect() as cluster:
        print("The rate starts at", rate(cluster.kv.mirror("config/")), flush=True)
        for change in cluster.kv.watch("config/"):
            print(change.key, "was deleted" if change.value is None else f"is {change.value.decode()}", flush=True)


if __name__ == "__main__":
    main()
