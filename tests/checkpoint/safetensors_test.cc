#include "checkpoint/safetensors.h"

#include "base/buffer.h"
#include "support/model.h"

namespace weightpulse::test {
namespace {

using namespace std::string_literals;

std::string file_of(const std::string& header, size_t data_bytes) {
  std::string file(8, '\0');
  store<uint64_t>(reinterpret_cast<uint8_t*>(file.data()), header.size());
  return file + header + std::string(data_bytes, 'x');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& range,
                  const std::string& more = "") {
  return '"' + name + R"(":{"dtype":"F16","shape":[)" + shape + R"(],"data_offsets":[)" + range +
         "]" + more + "}";
}

FileHeader read(const std::string& file) {
  return read_safetensors_header(BlobView(as_bytes(file)), "FILE");
}

TEST(Safetensors, AcceptsUntidyHeaders) {
  const std::string header = " {\"__metadata__\":null," +
                             entry("b", "2", "0,4", R"(,"x":{"shape":[-1.5,null]})") + "," +
                             entry("a", "", "4,6") + "," + entry("e", "0,5", "4,4") + "} ";
  const FileHeader parsed = read(file_of(header, 6));
  EXPECT_EQ(parsed.tensors,
            (Schema{{"a", DType::kF16, {}}, {"b", DType::kF16, {2}}, {"e", DType::kF16, {0, 5}}}));
  EXPECT_EQ(parsed.places[0].offset, 8 + header.size() + 4);
}

TEST(Safetensors, RefusesBadHeaders) {
  const std::string a = entry("a", "2", "0,4");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {file_of("{" + entry("a", "2", "4,0") + "}", 4), "does not fit"},
      {file_of("{" + a + "," + entry("b", "2", "2,6") + "}", 6), "overlaps"},
      {file_of("{" + entry("a", "2", "2,6") + "}", 6), "hole"},
      {file_of("{" + a + "}", 5), "trailing bytes"},
      {file_of("{" + a + "," + entry("a", "2", "4,8") + "}", 8), "twice"},
      {file_of("{" + entry("a", "4294967296,4294967296", "0,0") + "}", 0), "overflows"},
      {file_of("{" + entry("a", "-2", "0,4") + "}", 4), "wrong type"},
      {file_of("{" + entry("a", "[2]", "0,4") + "}", 4), "wrong type"},
      {file_of("{" + entry("a", "2", "0,4", ",\"x\":" + std::string(100'000, '[')) + "}", 4),
       "nested too deeply"},
      {file_of(R"({"a":{"dtype":"F16"}})", 0), "needs a dtype, a shape"},
      {file_of(R"({"__metadata__":{"k":1}})", 0), "metadata"},
      {file_of("[]", 0), "not a JSON object"},
      {file_of("{} x", 0), "not valid JSON"},
      {std::string(16, '\xFF'), "the limit is"},
      {std::string(64, '\0'), "zeros"},
      {"", "empty"},
  };
  for (const auto& bad : cases) EXPECT_ERROR(read(bad.first), "CorruptData: FILE.*" + bad.second);
  const std::string good = file_of("{" + a + "}", 4);
  for (size_t size = 1; size < good.size(); ++size)
    EXPECT_ERROR(read(good.substr(0, size)), "CorruptData.*cut short");
}

TEST(Safetensors, SaysWhatOtherFilesAre) {
  EXPECT_ERROR(read("version https://git-lfs.github.com/spec/v1\n"),
               "UnsupportedFormat.*git lfs pull");
  EXPECT_ERROR(read("<!DOCTYPE html><html>"), "UnsupportedFormat.*HTML");
  EXPECT_ERROR(read("PK\x03\x04\0\0\0\0 archive"s), "UnsupportedFormat.*pickle");
  EXPECT_ERROR(read("GGUF\x03\0\0\0 and more"s), "UnsupportedFormat.*GGUF");
  EXPECT_ERROR(read(file_of(R"({"a":{"dtype":"F3","shape":[],"data_offsets":[0,1]}})", 1)),
               "UnsupportedFormat.*F3");
}

}  // namespace
}  // namespace weightpulse::test
