// Writes small JPEGs of every kind into the folder named on the command line.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

// After <cstdio>, which it needs.
#include <jpeglib.h>

namespace {

constexpr int kSeeds = 160;
constexpr int kChoiceBytes = 96;  // For the target, after the end of the image.

std::mt19937 random_bits(1);

int below(int limit) { return random_bits() % limit; }

void choose_settings(jpeg_compress_struct& info) {
  constexpr int kSamplings[][2] = {{1, 1}, {2, 1}, {2, 2}, {1, 1}, {2, 1}, {2, 2}, {2, 2}, {1, 2}, {4, 1}};
  info.image_width = 1 + below(below(4) ? 90 : 300);
  info.image_height = 1 + below(50);
  if (below(5) == 0) info.image_width = info.image_height = 130;  // Enough for the scouts.
  info.input_components = 3;
  info.in_color_space = JCS_RGB;
  jpeg_set_defaults(&info);
  if (below(5) == 0) jpeg_set_colorspace(&info, below(4) ? JCS_GRAYSCALE : JCS_RGB);
  jpeg_set_quality(&info, below(4) ? 50 + below(51) : 1 + below(50), FALSE);
  const auto [across, down] = kSamplings[below(std::size(kSamplings))];
  info.comp_info[0].h_samp_factor = across;
  info.comp_info[0].v_samp_factor = down;
  info.optimize_coding = below(2);
  info.restart_interval = below(3) ? 0 : 1 + below(9);
  if (below(10) == 0) jpeg_simple_progression(&info);
#ifdef C_ARITH_CODING_SUPPORTED
  if (below(20) == 0) info.arith_code = TRUE, info.optimize_coding = FALSE;
#endif
}

void write_seed(std::FILE* file) {
  jpeg_error_mgr errors;
  jpeg_compress_struct info;
  info.err = jpeg_std_error(&errors);
  errors.emit_message = [](j_common_ptr, int) {};
  jpeg_create_compress(&info);
  jpeg_stdio_dest(&info, file);
  choose_settings(info);
  jpeg_start_compress(&info, TRUE);
  const int noise = 1 << below(8);
  std::vector<JSAMPLE> samples(info.image_width * 3);
  for (JSAMPROW row = samples.data(); info.next_scanline < info.image_height;) {
    for (size_t i = 0; i < samples.size(); ++i) {
      const int wave = 120 + 100 * std::sin(i / 3 * 0.1 * (1 + i % 3) + info.next_scanline * 0.2);
      samples[i] = std::clamp(wave + below(noise) - noise / 2, 0, 255);
    }
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  for (int i = 0; i < kChoiceBytes; ++i) std::fputc(below(256), file);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return std::fputs("usage: make_seeds FOLDER\n", stderr), 2;
  for (int i = 0; i < kSeeds; ++i) {
    const std::string path = std::string(arguments[1]) + "/seed-" + std::to_string(i) + ".jpg";
    std::FILE* file = std::fopen(path.c_str(), "wb");
    if (file == nullptr) return std::perror(path.c_str()), 1;
    write_seed(file);
    std::fclose(file);
  }
}
