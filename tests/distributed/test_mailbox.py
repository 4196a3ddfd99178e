"""Messages between ranks, through the store."""

from datetime import timedelta

import torch.distributed as dist

from dflash_ddp.distributed.store import Mailbox, wait_for


def test_a_message_past_the_stores_own_limit_arrives_whole_and_leaves_nothing():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    keys = store.num_keys()
    mailbox = Mailbox(store, "box")
    message = ["".join(map(str, range(2_000_000))), "é \ud800"]
    mailbox.put(3, message)
    assert mailbox.has(3) and not mailbox.has(2)
    assert mailbox.take(3) == message
    assert store.num_keys() == keys


def test_a_wait_outlasts_the_stores_timeout():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(milliseconds=20))
    tries = []

    class Late:
        def get(self, key):
            tries.append(key)
            if len(tries) == 3:
                store.set(key, "here")
            return store.get(key)

    assert wait_for(Late(), "key") == b"here" and len(tries) == 3
