// Stands in for csrc/ptx/convert.cuh on the CPU.
#pragma once
#include "ptx/basics.cuh"

enum class Dtype { float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, boolean };
