#include "stream/format/attachments.h"

#include "base/compress.h"
#include "base/text.h"
#include "stream/format/download.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxAttachmentBytes = kMaxSideBytes + (16 << 20);

std::string content_hash(ByteView content) { return to_hex(sha256(content)).substr(0, 32); }

bool is_intact(const StreamContext& context, const ObjectRef& object, bool thorough) {
  try {
    return thorough ? download(context, object) != nullptr : is_stored(context.store(), object);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return false;
  }
}

}  // namespace

Buffer<uint8_t> read_attachment(const StreamContext& context, const Attachment& attachment) {
  if (attachment.object.size > kMaxAttachmentBytes)
    throw CorruptData(concat(quote(attachment.object.key), " is too large"));
  const Bytes packed = context.background().run(
      [&context, object = attachment.object] { return download(context, object)->read_all(); });
  WireReader in(packed);
  return read_packed(in, kMaxAttachmentBytes);
}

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
                  const std::optional<Attachment>& previous, uint64_t sequence, bool thorough) {
  const std::string hash = content_hash(content);
  const bool is_same = previous && previous->content == hash;
  if (is_same && is_intact(context, previous->object, thorough)) return *previous;
  Buffer<uint8_t> packed;
  write_packed(content, packed);
  const auto upload_with = [&](const Bytes& salt) {
    Upload upload(context.keyring(), salt);
    upload.append(packed);
    upload.finish();
    return upload;
  };
  if (is_same) {
    const ObjectRef& lost = previous->object;
    context.warn(context.label(lost.key) + " is missing or damaged; storing it again");
    // Under its old key it mends the earlier versions too. Another zstd may give other bytes, and
    // those must not be stored with the old salt.
    const uint64_t number = *key_names::number_of(lost.key);
    if (const Upload again = upload_with(lost.salt); again.ref(number).key == lost.key)
      return {again.send(context.store(), number), hash};
  }
  return {upload_with({}).send(context.store(), sequence), hash};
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
