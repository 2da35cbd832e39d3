#pragma once

#include <weightpulse/store.h>

namespace weightpulse {

std::shared_ptr<Store> directory_store(const std::filesystem::path& folder);
std::shared_ptr<Store> http_store(std::string_view url, const StoreOptions& options);
std::shared_ptr<Store> s3_store(std::string_view location, const StoreOptions& options);

/// Throws InvalidArgument for a key that could leave the store or need escaping.
void check_key(std::string_view key);

/// The part of `object` that `options` asks for.
Bytes read_range(const Blob& object, const ReadOptions& options);

/// Whether the store refuses a second create of one key.
bool refuses_second_create(Store& store);

}  // namespace weightpulse
