"""Attention within sequences whose tokens are concatenated, as (tokens, heads, channels).

`cu_seqlens` holds the B + 1 boundaries of the sequences. flash-attn 1 calls these functions
"unpadded", and flash-attn 2 calls them "varlen".
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cvops.compat._events import missing_kernel

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def _attend_in_batch(
    q: Tensor, kv: Tensor, dropout: float, scale: float | None, causal: bool, aligns_ends: bool
) -> Tensor:
    """Takes q (B, Tq, H, D) and kv (B, Tk, 2, H, D), and returns (B * Tq, H, D)."""
    queries, keys, mask = q.shape[1], kv.shape[1], None
    # A query that sees no key gives 0. Some of torch's kernels would give NaN, or fail.
    blind = queries if keys == 0 else queries - keys if causal and aligns_ends else 0
    if blind > 0:
        output = q[:, :blind] * 0
        if blind < queries:
            rest = _attend_in_batch(q[:, blind:], kv, dropout, scale, causal, aligns_ends)
            output = torch.cat([output, rest.unflatten(0, (len(q), keys))], 1)
        return output.flatten(0, 1)
    if causal and aligns_ends and queries != keys:
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if q.shape[2] != kv.shape[3]:  # Consecutive heads of the queries share a head of the keys.
        kv = kv.repeat_interleave(q.shape[2] // kv.shape[3], 3)
    q, k, v = (each.transpose(1, 2) for each in (q, *kv.unbind(2)))
    output = nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=causal and mask is None, scale=scale
    )
    return output.transpose(1, 2).flatten(0, 1)


def _attend(
    q: Tensor, kv: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, *options: Any
) -> Tensor:
    """Runs sequences of the same lengths as one batch, so that nothing is padded or masked."""
    count = len(cu_q) - 1
    if (len(q), len(kv)) == (count * max_q, count * max_k):  # This needs no synchronisation.
        batches = q.unflatten(0, (count, max_q)), kv.unflatten(0, (count, max_k))
        return _attend_in_batch(*batches, *options)
    q_lengths, k_lengths = ([b - a for a, b in pairwise(cu.tolist())] for cu in (cu_q, cu_k))
    sequences = q.split(q_lengths), kv.split(k_lengths)
    groups = defaultdict(list)
    for i, lengths in enumerate(zip(q_lengths, k_lengths, strict=True)):
        groups[lengths].append(i)
    outputs: dict[int, Tensor] = {}
    for (length, _), members in groups.items():
        queries, keys = (torch.stack([each[i] for i in members]) for each in sequences)
        output = _attend_in_batch(queries, keys, *options).unflatten(0, (len(members), length))
        outputs.update(zip(members, output.unbind(), strict=True))
    return torch.cat([outputs[i] for i in range(count)])


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Its causal mask aligns the first query with the first key."""
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(q, kv, *sizes, dropout_p, softmax_scale, causal, False)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Its causal mask aligns the last query with the last key, as from flash-attn 2.1 on."""
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(q, kv, *sizes, dropout_p, softmax_scale, causal, True)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    sizes = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return _attend(qkv[:, 0], qkv[:, 1:], *sizes, dropout_p, softmax_scale, causal, True)


flash_attn_unpadded_qkvpacked_func = flash_attn_varlen_qkvpacked_func


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(q, torch.stack([k, v], 1), *sizes, dropout_p, softmax_scale, causal, True)


# These three take sequences of one length, as (batch, tokens, heads, channels).


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    return _attend_in_batch(q, kv, dropout_p, softmax_scale, causal, True).unflatten(0, q.shape[:2])


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    return flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], dropout_p, softmax_scale, causal)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    return flash_attn_kvpacked_func(q, torch.stack([k, v], 2), dropout_p, softmax_scale, causal)


class FlashMHA(nn.Module):
    """BEVFusion imports this layer, and only its radar encoder builds one."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise missing_kernel("flash_attn.flash_attention.FlashMHA")


LAYERS = {"FlashMHA": FlashMHA}
