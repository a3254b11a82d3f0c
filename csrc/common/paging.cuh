// Paged addressing: from a key's number in its sequence to its place in the cache.
#pragma once
#include "common/sequence.cuh"

struct Place {
  int page, in_page;
};

// For `0 <= key < capacity`. The table may hold anything: see `valid_page`. Of an int64 the low half will do.
INLINE Place look_up_key(const Problem& p, int seq, int key) {
  int entry = p.layout.page_size.divide(key);
  const char* id = p.tensors.block_table + seq * p.layout.table_row_bytes + entry * p.layout.table_entry_bytes;
  return {*reinterpret_cast<const int*>(id), key - entry * p.layout.page_size.value};
}

// Without a table a sequence has one page, or its own part of the one page of packed keys.
INLINE Place unpaged_place(const Problem& p, int seq, const Sequence& sequence, int key) {
  return {p.tensors.cu_seqlens_k ? 0 : seq, sequence.key_start + key};
}

// Apart from the look-up, so that nothing waits for the table until the page is needed.
INLINE int valid_page(const Problem& p, int page) { return min(u32(page), u32(p.layout.pages - 1)); }

INLINE const char* key_address(const char* head, const KeyStrides& strides, Place place) {
  return head + u32(place.page) * u64(strides.page) + u64(u32(place.in_page)) * strides.token;
}
