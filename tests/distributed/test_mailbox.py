"""Messages between ranks, through the store."""

import torch.distributed as dist

from dflash_ddp.distributed.store import Mailbox


def test_a_message_past_the_stores_own_limit_arrives_whole_and_leaves_nothing():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    keys = store.num_keys()
    mailbox = Mailbox(store, "box")
    message = ["".join(map(str, range(2_000_000))), "é \ud800"]
    mailbox.put(3, message)
    assert mailbox.has(3) and not mailbox.has(2)
    assert mailbox.take(3) == message
    assert store.num_keys() == keys
