from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import FullAttention, Recurrent, SlidingWindow, StateArray
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager

BLOCK = 4
FULL, RECURRENT = FullAttention(1, 8), Recurrent((StateArray((8,)),))


def sliding(window):
    return SlidingWindow(1, 8, window)


def manager(*blocks, layers=(FULL,), block_size=BLOCK, max_evictable=None, **options):
    """`blocks` has the size of each pool."""
    layout = CacheLayout.of(layers, block_size, None, shared=True)
    return CacheManager(layout, [BlockPool(count, max_evictable) for count in blocks], **options)
