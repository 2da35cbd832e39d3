#include "stream/format/attachments.h"

#include "base/compress.h"
#include "base/text.h"
#include "stream/format/objects.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxAttachmentBytes = kMaxSideBytes + (16 << 20);

std::string content_hash(ByteView content) { return to_hex(sha256(content)).substr(0, 32); }

Buffer<uint8_t> read_attachment(const StreamContext& context, const Attachment& attachment) {
  if (attachment.object.size > kMaxAttachmentBytes)
    throw CorruptData(concat(quote(attachment.object.key), " is too large"));
  const Downloaded result = download(context, {&attachment.object, 1}).front();
  if (result.fault) std::rethrow_exception(result.fault);
  const Bytes packed = result.blob->read_all();
  WireReader in(packed);
  return read_packed(in, kMaxAttachmentBytes);
}

}  // namespace

Bytes encode_attachment(const Schema& schema) {
  Buffer<uint8_t> bytes;
  WireWriter out(bytes);
  for (const TensorInfo& tensor : schema) write_tensor_info(tensor, out);
  return {bytes.begin(), bytes.end()};
}

Bytes encode_attachment(const FolderFiles& files) {
  Buffer<uint8_t> bytes;
  WireWriter out(bytes);
  out.sized(as_bytes(files.weights_name));
  for (const auto& [name, content] : files.side_files) {
    out.sized(as_bytes(name));
    out.sized(content);
  }
  return {bytes.begin(), bytes.end()};
}

Attachment attach(const StreamContext& context, ByteView content,
                  const std::optional<Attachment>& previous, uint64_t sequence) {
  const std::string hash = content_hash(content);
  if (previous && previous->content == hash) return *previous;
  Buffer<uint8_t> packed;
  write_packed(content, packed);
  Upload upload(context.keyring());
  upload.append(packed);
  upload.finish();
  return {upload.send(context.store(), sequence), hash};
}

Schema read_schema(const StreamContext& context, const Record& record) {
  const Buffer<uint8_t> bytes = read_attachment(context, record.tensors);
  Schema schema;
  for (WireReader in(bytes); !in.rest().empty();) read_next_tensor(in, schema);
  return schema;
}

FolderFiles read_folder_files(const StreamContext& context, const Record& record) {
  FolderFiles files;
  if (!record.files) return files;
  const auto check_name = [](bool allowed, std::string_view name) {
    if (!allowed)
      throw CorruptData(concat("the stream holds a file with the forbidden name ", quote(name)));
  };
  const Buffer<uint8_t> bytes = read_attachment(context, *record.files);
  WireReader in(bytes);
  const std::string& weights = files.weights_name = as_text(in.sized());
  check_name(weights.ends_with(".safetensors") &&
                 weights.find_first_of(std::string_view("/\0", 2)) == std::string::npos,
             weights);
  while (!in.rest().empty()) {
    const std::string name(as_text(in.sized()));
    check_name(is_side_file(name), name);
    const ByteView content = in.sized();
    files.side_files[name].assign(content.begin(), content.end());
  }
  return files;
}

void check_stream_schema(const StreamContext& context, const Record& record, const Schema& schema) {
  if (content_hash(encode_attachment(schema)) == record.tensors.content) return;
  check_same_schema(read_schema(context, record), concat("the stream ", context.store().name()),
                    schema, "these weights");
}

}  // namespace weightpulse
