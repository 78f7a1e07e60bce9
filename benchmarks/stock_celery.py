"""The peer: a Celery application with stock settings and one task that does nothing."""

import os

from celery import Celery

app = Celery("stock", broker=os.environ["STOCK_URL"], backend=os.environ["STOCK_URL"])


@app.task(name="nothing")
def nothing():
    return None
