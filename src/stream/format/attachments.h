#pragma once

#include "base/buffer.h"
#include "checkpoint/files.h"
#include "checkpoint/side_files.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// What a folder needs beside the weights.
struct FolderFiles {
  std::vector<std::string> weights_names = {kWeightsName};  ///< As in a FilePlan.
  SideFiles side_files = {};
  std::string views = {};  ///< See ModelDescription.
};

Bytes encode_attachment(const Schema& schema);
Bytes encode_attachment(const FolderFiles& files);
/// Empty if readers would refuse the plan's file names or its size.
std::optional<Bytes> encode_attachment(const FilePlan& plan);
Schema decode_schema(ByteView content);

/// Stores `content` for version `sequence`, unless `previous` already holds it. If the store has
/// lost `previous`, the content is stored again. Only a `thorough` call downloads all of
/// `previous`, and so notices damage.
Attachment attach(const StreamContext& context, ByteView content,
                  const std::optional<Attachment>& previous, uint64_t sequence,
                  bool thorough = false);
/// The content that was attached.
Buffer<uint8_t> read_attachment(const StreamContext& context, const Attachment& attachment);

Schema read_schema(const StreamContext& context, const Record& record);
/// Refuses any file name that a publisher would not send, so nothing can land outside the folder.
FolderFiles read_folder_files(const StreamContext& context, const Record& record);
/// The layout of the published files, with names checked likewise. `record` must have `headers`.
FilePlan read_file_plan(const StreamContext& context, const Record& record);

bool is_schema_of(const Record& record, const Schema& schema);
/// Throws SchemaMismatch unless `record` has `schema`. Downloads nothing if they match.
void check_stream_schema(const StreamContext& context, const Record& record, const Schema& schema);

}  // namespace weightpulse
