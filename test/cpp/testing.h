// The test harness: TEST defines a case, and testing.cc runs every case of its program.
#pragma once

#include <exception>
#include <string>
#include <string_view>

namespace testing {

bool Register(const char* name, void (*body)());

// Ends the case unless `passed`.
void Check(bool passed, std::string_view what, int line);
void CheckContains(std::string_view text, std::string_view part, int line);

// What `body` throws as an `Error`, or the empty string.
template <typename Error = std::exception, typename Body>
std::string MessageOf(Body body) {
  try {
    body();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace testing

#define TEST(name)                                                                \
  static void name();                                                             \
  [[maybe_unused]] static const bool k##name = ::testing::Register(#name, &name); \
  static void name()

#define CHECK(...) ::testing::Check(bool(__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define CHECK_CONTAINS(text, part) ::testing::CheckContains(text, part, __LINE__)
#define CHECK_THROWS(part, ...) CHECK_CONTAINS(::testing::MessageOf([&] { __VA_ARGS__; }), part)
