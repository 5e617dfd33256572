#include "test/cpp/testing.h"

#include <iostream>
#include <utility>
#include <vector>

namespace testing {
namespace {

// Not a std::exception, so that the code under test cannot catch it.
struct Failure {
  std::string message;
};

std::vector<std::pair<const char*, void (*)()>>& Cases() {
  static std::vector<std::pair<const char*, void (*)()>> cases;
  return cases;
}

std::string Run(void (*body)()) {
  try {
    body();
    return "";
  } catch (const Failure& failure) {
    return failure.message;
  } catch (const std::exception& error) {
    return std::string("threw: ") + error.what();
  }
}

}  // namespace

bool Register(const char* name, void (*body)()) {
  Cases().emplace_back(name, body);
  return true;
}

void Check(bool passed, std::string_view what, int line) {
  if (!passed) throw Failure{"line " + std::to_string(line) + ": " + std::string(what)};
}

void CheckContains(std::string_view text, std::string_view part, int line) {
  Check(text.find(part) != text.npos,
        "expected \"" + std::string(part) + "\" in \"" + std::string(text) + "\"", line);
}

}  // namespace testing

int main() {
  size_t failed = 0;
  for (auto [name, body] : testing::Cases()) {
    if (std::string failure = testing::Run(body); !failure.empty()) {
      std::cout << "FAILED " << name << ", " << failure << std::endl;
      ++failed;
    }
  }
  std::cout << testing::Cases().size() - failed << " passed, " << failed << " failed" << std::endl;
  return failed > 0;
}
