#include "csrc/ffi/parameters.h"

#include <cstring>
#include <limits>
#include <random>
#include <stdexcept>

#include "test/cpp/testing.h"

namespace torch_xla_triton {
namespace {

using Words = std::vector<int64_t>;

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
constexpr int64_t kInt64Max = std::numeric_limits<int64_t>::max();

char input[64], output[256];
const std::vector<Buffer> kBuffers = {{input, sizeof(input), false},
                                      {output, sizeof(output), true}};
const Words kMatrixMap = {kTensorMap, 1, 16, 7, 3, 1, 2, 8, 4, 4, 6, 32, 2};
std::vector<cuda::TensorMapSpec> encoded;

void Encode(const cuda::TensorMapSpec& spec, void* destination) {
  std::memset(destination, 0, cuda::kTensorMapBytes);
  encoded.push_back(spec);
}

std::vector<Parameter> Pack(const Words& words, const std::vector<Buffer>& buffers = kBuffers) {
  encoded.clear();
  return PackParameters(words.data(), words.size(), buffers, Encode);
}

std::array<unsigned, 3> Grid(const Words& words) { return ParseGrid(words.data(), words.size()); }

template <typename Value>
Value ValueOf(const Parameter& parameter) {
  CHECK(parameter.size == sizeof(Value));
  Value value;
  std::memcpy(&value, parameter.bytes, sizeof(value));
  return value;
}

TEST(PacksNoParameters) { CHECK(Pack({}).empty()); }

TEST(PacksScalarsAtTheirOwnSize) {
  auto packed =
      Pack({kScalar, 1, 1, kScalar, 2, -2, kScalar, 4, 0x3fc00000, kScalar, 8, kInt64Max});
  CHECK(packed.size() == 4);
  CHECK(ValueOf<bool>(packed[0]));
  CHECK(ValueOf<int16_t>(packed[1]) == -2);
  CHECK(ValueOf<float>(packed[2]) == 1.5f);
  CHECK(ValueOf<int64_t>(packed[3]) == kInt64Max);
}

TEST(PacksPointersIntoOperandsAndResults) {
  auto packed = Pack({kPointer, 1, 0, kPointer, 0, 12, kPointer, 0, sizeof(input)});
  CHECK(ValueOf<char*>(packed[0]) == output);
  CHECK(ValueOf<char*>(packed[1]) == input + 12);
  CHECK(ValueOf<char*>(packed[2]) == input + sizeof(input));
}

TEST(PacksAnEmptyBufferThatHasNoAddress) {
  auto packed = Pack({kPointer, 0, 0}, {{nullptr, 0, false}, {nullptr, 0, true}});
  CHECK(ValueOf<char*>(packed[0]) == nullptr);
}

TEST(PacksATensorMap) {
  CHECK(Pack(kMatrixMap).at(0).size == cuda::kTensorMapBytes);
  const cuda::TensorMapSpec& spec = encoded.at(0);
  CHECK(spec.address == output + 16);
  CHECK(spec.element_type == 7 && spec.swizzle == 3 && spec.nan_padding && spec.rank == 2);
  CHECK(spec.sizes == decltype(spec.sizes){8, 6});
  CHECK(spec.byte_strides == decltype(spec.byte_strides){4, 32});
  CHECK(spec.box == decltype(spec.box){4, 2});
}

TEST(ReadsSharedMemoryOnlyThroughTheResult) {
  std::vector<Buffer> aliased = {{input, sizeof(input), false}, {input, sizeof(input), true}};
  CHECK(ValueOf<char*>(Pack({kPointer, 1, 0}, aliased)[0]) == input);
  CHECK_THROWS("in the same memory", Pack({kPointer, 0, 0}, aliased));
}

TEST(NamesWhatIsDamaged) {
  CHECK_THROWS("parameter kind 3 is out of range", Pack({3, 0, 0}));
  CHECK_THROWS("scalar size 9 is out of range", Pack({kScalar, 9, 0}));
  CHECK_THROWS("scalar value is missing", Pack({kScalar, 4}));
  CHECK_THROWS("buffer 2 is out of range", Pack({kPointer, 2, 0}));
  CHECK_THROWS("buffer 0 is out of range", Pack({kPointer, 0, 0}, {}));
  CHECK_THROWS("offset 65 is out of range", Pack({kPointer, 0, 65}));
  CHECK_THROWS("offset -1 is out of range", Pack({kPointer, 0, -1}));
  CHECK_THROWS("rank 6 is out of range", Pack({kTensorMap, 0, 0, 7, 0, 0, 6}));
}

TEST(RejectsEveryTruncatedTensorMap) {
  for (auto end = kMatrixMap.begin() + 1; end != kMatrixMap.end(); ++end) {
    CHECK_THROWS("is missing", Pack(Words(kMatrixMap.begin(), end)));
  }
}

TEST(ParsesAGridOfThreePositiveSizes) {
  CHECK(Grid({kInt32Max, 2, 1}) == std::array<unsigned, 3>{kInt32Max, 2, 1});
  CHECK_THROWS("grid size is missing", Grid({1, 1}));
  CHECK_THROWS("more than three", Grid({1, 1, 1, 1}));
  CHECK_THROWS("out of range", Grid({1, 0, 1}));
  CHECK_THROWS("out of range", Grid({kInt32Max + 1, 1, 1}));
}

// The copy has no spare capacity, so that ASan sees a read past its end.
Words Damage(Words words, std::mt19937_64& random) {
  const Words edges = {
      -kInt64Max - 1, -1,       0, 1, 2, 3, 5, 6, 8, 9, 64, 65, 256, 257, kInt32Max,
      kInt32Max + 1,  kInt64Max};
  for (int edits = 1 + random() % 3; edits > 0 && !words.empty(); --edits) {
    auto place = words.begin() + random() % words.size();
    int64_t edge = edges[random() % edges.size()];
    switch (random() % 5) {
      case 0:
        *place = edge;
        break;
      case 1:
        *place ^= uint64_t{1} << random() % 64;
        break;
      case 2:
        words.insert(place, edge);
        break;
      case 3:
        words.erase(place);
        break;
      default:
        words.erase(place, words.end());
    }
  }
  return Words(words.begin(), words.end());
}

// `check` gets each damaged copy of `valid`, and throws std::invalid_argument to reject it.
void CheckDamagedCopies(const Words& valid, void (*check)(const Words&)) {
  constexpr int kCopies = 20000;
  std::mt19937_64 random(1);
  int rejected = 0;
  for (int copy = 0; copy < kCopies; ++copy) {
    std::string error =
        testing::MessageOf<std::invalid_argument>([&] { check(Damage(valid, random)); });
    if (error.empty()) continue;
    CHECK_CONTAINS(error, "its custom call is damaged");
    ++rejected;
  }
  CHECK(rejected > kCopies / 2 && rejected < kCopies);
}

bool InABuffer(void* address) {
  auto within = [address](const Buffer& buffer) {
    return uintptr_t(address) - uintptr_t(buffer.address) <= buffer.size;
  };
  return within(kBuffers[0]) || within(kBuffers[1]);
}

TEST(DamagedParametersAreRejectedOrStayInBounds) {
  Words valid = {kPointer, 0, 8, kScalar, 4, 1000, kPointer, 1, 0};
  valid.insert(valid.end(), kMatrixMap.begin(), kMatrixMap.end());
  CheckDamagedCopies(valid, [](const Words& words) {
    std::vector<Parameter> packed = Pack(words);
    size_t word = 0, map = 0;
    for (const Parameter& parameter : packed) {
      if (words.at(word) == kTensorMap) {
        const cuda::TensorMapSpec& spec = encoded.at(map++);
        CHECK(InABuffer(spec.address) && spec.rank >= 1 && spec.rank <= cuda::kMaxTensorMapRank);
        word += 7 + 3 * spec.rank;
      } else {
        CHECK(parameter.size >= 1 && parameter.size <= 8);
        CHECK(words[word] == kScalar || InABuffer(ValueOf<void*>(parameter)));
        word += 3;
      }
    }
    CHECK(word == words.size());
  });
}

TEST(DamagedGridsAreRejectedOrReadExactly) {
  CheckDamagedCopies({1024, 2, 1}, [](const Words& words) {
    auto [x, y, z] = Grid(words);
    CHECK(words == Words{x, y, z});
    CHECK(int32_t(x) > 0 && int32_t(y) > 0 && int32_t(z) > 0);
  });
}

}  // namespace
}  // namespace torch_xla_triton
