#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "forge/system/files.h"

namespace wd::forge {
namespace {

class Hash {
 public:
  Hash() { require(context_ && EVP_DigestInit(context_.get(), EVP_sha256()) == 1, "libcrypto has no SHA-256"); }

  Hash& add(std::string_view bytes) {
    EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
    return *this;
  }

  std::string digits() {
    std::array<unsigned char, 32> digest{};
    EVP_DigestFinal(context_.get(), digest.data(), nullptr);
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256(std::string_view bytes) { return Hash().add(bytes).digits(); }

std::string sha256_of_file(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::string chunk(std::size_t{1} << 18, '\0');
  for (Hash hash;;) {
    const ssize_t count = read(file.get(), chunk.data(), chunk.size());
    if (count < 0) fail(ErrorKind::kBadFile, "{}: cannot be read", path.string());
    if (count == 0) return hash.digits();
    hash.add({chunk.data(), static_cast<std::size_t>(count)});
  }
}

}  // namespace wd::forge
