#pragma once

#include <cstdint>
#include <optional>
#include <string>

/// The keys of a stream in its store.
namespace weightpulse::key_names {

/// Copies of the newest commit record and catalog. They may lag behind the numbered keys.
inline constexpr const char* kHead = "head";
inline constexpr const char* kCatalogHead = "catalog";

/// Folders of immutable keys, whose names start with a number.
inline constexpr const char* kVersions = "versions";
inline constexpr const char* kCatalogs = "catalogs";
inline constexpr const char* kObjects = "objects";

/// Generations of the table of all tags. A tag's move has the number of the generation that made
/// it.
inline constexpr const char* kMoves = "moves";
/// Copies of the tags in the newest generation, and a list of the copies' keys. They may lag.
inline constexpr const char* kTags = "tags";
inline constexpr const char* kTagList = "tag-list";
/// The objects of tags have this number plus a generation. No version gets that far.
inline constexpr uint64_t kFirstTagNumber = 800'000'000'000;
/// The objects of a tag in format 1 have a random number from here up.
inline constexpr uint64_t kFirstRandomNumber = 900'000'000'000;
/// What the ranks of a trainer leave for each other lies among the objects, with no hash in its
/// key.
inline constexpr std::string_view kMailMark = "-0000000000000000";

/// Objects are hashed, encrypted, fetched and cached in chunks of this size.
inline constexpr uint64_t kChunkBytes = 4 << 20;
inline constexpr uint64_t kMaxRecordBytes = kChunkBytes;
/// Catalogs older than this many generations are deleted. Keeping several means that a writer with
/// a slightly stale catalog still finds the next generation's key taken.
inline constexpr uint64_t kKeptGenerations = 16;
/// The suffix of the key that lists an object's chunk hashes.
inline constexpr std::string_view kChunkList = ".chunks";

std::string numbered(std::string_view folder, uint64_t number);

/// The number in an immutable key of a stream; empty for any other key.
std::optional<uint64_t> number_of(std::string_view key);
bool is_tag(std::string_view key);

}  // namespace weightpulse::key_names
