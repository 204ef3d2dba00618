#include "base/unicode.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/stringbuffer.h>

#include "base/error.h"

namespace wd {

std::string to_utf8(std::string bytes, const std::string& file) {
  const size_t size = bytes.size();
  bytes.append(4, ' ');  // the stream reads one code unit ahead
  rapidjson::MemoryStream memory(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> input(memory);
  rapidjson::StringBuffer text;
  while (memory.Tell() <= size) {
    if (input.GetType() == rapidjson::kUTF8) {
      text.Put(static_cast<char>(input.Take()));  // unchecked: compilers take any bytes in a comment
    } else if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(input, text)) {
      fail(ErrorKind::kBadFile, "{}: has half a character before byte {}", file, memory.Tell());
    }
  }
  return {text.GetString(), text.GetSize()};
}

}  // namespace wd
