"""The `faircal` command, except that its last process gets $SIGNAL after embedding three batches.

Every batch is committed at once, and a job that torchrun has restarted is left in peace.
"""

import os
import signal
import time

from faircal_torch.cli import main
from faircal_torch.data.long_run import embedding as long_run
from faircal_torch.data.long_run import journal

embed_and_sample = long_run.embed_and_sample


def interrupted(*args, **options):
    for number, batch in enumerate(embed_and_sample(*args, **options), 1):
        yield batch
        if number == 3:
            signal.raise_signal(int(os.environ["SIGNAL"]))


if __name__ == "__main__":
    journal.COMMIT_SECONDS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    is_last = int(os.getenv("RANK", "0")) == int(os.getenv("WORLD_SIZE", "1")) - 1
    restarted = os.getenv("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if is_last and not restarted:
        long_run.embed_and_sample = interrupted
    if restarted and not is_last:
        time.sleep(1)  # so that the worker finds its dead leader's address in torchrun's store
    raise SystemExit(main())
