// Stands in for csrc/ptx/copy.cuh on the CPU.
#pragma once

void prefetch_to_l2(const void*);
