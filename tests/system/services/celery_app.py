"""A Celery application whose broker is the folder in `BROKER`. Run as a script, it queues one task."""

import os
import time
from pathlib import Path

from celery import Celery

FOLDER = Path(os.environ["BROKER"])

app = Celery("celery_app", broker="filesystem://")
app.conf.broker_transport_options = {
    "data_folder_in": FOLDER / "queue",
    "data_folder_out": FOLDER / "queue",
    "control_folder": FOLDER / "control",
}
app.conf.worker_enable_remote_control = False


@app.task(name="work")
def work():
    (FOLDER / "started").write_text(os.environ["RAFTCTL_TASK"])
    time.sleep(6)
    (FOLDER / "finished").write_text(str(time.time()))


if __name__ == "__main__":
    work.delay()
