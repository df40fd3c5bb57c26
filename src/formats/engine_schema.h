// An engine file's durable and disposable parts as CBOR.
#pragma once

#include "formats/engine_file.h"

namespace propfan::formats {

/// Of each tensor in the weights section, and of that section in the file.
constexpr std::size_t weight_alignment = 256;

struct Weight {
  std::size_t offset = 0;
  Tensor tensor;
};

/// Appends to `weights`, by rising offset, the tensors that belong in the weights section.
std::string encode(const Durable& durable, std::vector<Weight>& weights);
std::string encode(const Disposable& disposable);

/// Large constants point into `weights`. These throw an Error if the content does not follow the schema.
Durable decode_durable(std::span<const std::byte> description, const SharedBytes& weights);
Disposable decode_disposable(std::span<const std::byte> bytes);

}  // namespace propfan::formats
