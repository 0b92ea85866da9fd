// FLAC (RFC 9639) of up to 24 bits. It is safe on any bytes, but skips the CRCs: a file was checked by FFmpeg
// when it was stored, and has had the table's checksums since.
#pragma once

#include <cstdint>
#include <span>

namespace tensoryard::audio {

// Fills `out` with the mean of the channels, with 1 for full scale. False if the file is not of this kind,
// or has fewer samples.
bool decode_flac(std::span<const uint8_t> file, std::span<float> out);

}  // namespace tensoryard::audio
