// One output's part of a superblock (formats.h), and how it goes into a panel and comes out again.
#pragma once

#include "../formats.h"

namespace paceline {

// Each kind of scale uses only some of the fields.
struct Superblock {
  uint8_t codes[kSuperblock];
  Half halves[kSuperblockBlocks];        // a scale for each block, or the units
  uint8_t bytes[2 * kSuperblockBlocks];  // exponents, or scales, or scales and then mins
};

// `first` is the input at which the superblock begins.
void store_superblock(const Superblock& from, Format format, int inputs, int first, int output,
                      std::byte* panel);

// Writes the weights that it stands for.
void read_superblock(Format format, int inputs, int first, int output, const std::byte* panel,
                     float* out);

float to_float(Half half);

}  // namespace paceline
