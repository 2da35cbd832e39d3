#include "base/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <weightpulse/error.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/buffer.h"
#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/text.h"

namespace weightpulse {
namespace {

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : fs::path(".");
}

fs::path hidden_name_in(const fs::path& folder) {
  return folder / (".weightpulse-" + to_hex(random_bytes(8)) + ".tmp");
}

FileStamp stamp_from(const struct stat& status) {
  return {{status.st_dev, status.st_ino},
          static_cast<uint64_t>(status.st_size),
          {status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
          {status.st_ctim.tv_sec, status.st_ctim.tv_nsec},
          status.st_nlink};
}

/// What comes before "://", if `path` starts like a URL. Otherwise empty.
std::string scheme_of(const fs::path& path) {
  const std::string text = lower_case(trim(path.native()));
  const size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+.-");
  return end != std::string::npos && text.substr(end).starts_with("://") ? text.substr(0, end) : "";
}

}  // namespace

std::optional<FileStamp> stamp_of(const fs::path& path) {
  struct stat status = {};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(stamp_from(status)) : std::nullopt;
}

void sync_names(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  // Some network file systems cannot sync a folder, and make renames durable themselves.
  ::fsync(descriptor);
  ::close(descriptor);
}

void throw_errno(std::string_view action, const fs::path& path) {
  const int code = errno;
  const std::string message = concat("cannot ", action, " ", quote(path.native()), ": ",
                                     std::generic_category().message(code));
  if (code == ENOENT) throw NotFound(message);
  throw IoError(message);
}

void refuse_url(const fs::path& path) {
  // The rest of a URL may hold a password.
  if (const std::string scheme = scheme_of(path); !scheme.empty()) {
    throw InvalidArgument(concat("a local path is needed, but \"", scheme,
                                 "://...\" is a URL; only a stream can be named by a URL"));
  }
  constexpr std::array<std::string_view, 8> kSchemes = {
      "az:", "file:", "gs:", "hf:", "http:", "https:", "memory:", "s3:"};
  for (const fs::path& part : path) {
    const std::string name = lower_case(part.native());
    if (std::ranges::count(kSchemes, name) == 0) continue;
    throw InvalidArgument(concat(path, " looks like a URL that has lost a slash of its \"", name,
                                 "//\", as in a pathlib.Path; pass a stream's URL as a string, and "
                                 "a local path for anything else"));
  }
}

fs::path local_path(const fs::path& path) {
  if (!scheme_of(path).empty() || !is_present(path)) refuse_url(path);
  if (path.empty() || *path.begin() != "~" || is_present(path)) return path;
  const std::optional<std::string> home = environment("HOME");
  if (!home) throw InvalidArgument(concat(path, " starts with ~, but HOME is not set"));
  return *home + path.native().substr(1);
}

fs::path temporary_folder() {
  // /tmp is often in memory, and the point of a temporary file is to save memory.
  return environment("TMPDIR").value_or(::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp");
}

void remove_pending_files(const fs::path& folder) {
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with(".weightpulse-") && name.ends_with(".tmp") && !is_folder(folder / name))
      remove_file(folder / name);
  }
}

std::optional<File> File::open_if_exists(const fs::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0 && errno == ENOENT) return std::nullopt;
  if (descriptor < 0) throw_errno("open", path);
  File file(descriptor, path);
  struct stat status = {};
  if (::fstat(descriptor, &status) != 0) throw_errno("inspect", path);
  if (!S_ISREG(status.st_mode)) {
    throw InvalidArgument(concat(
        path, S_ISDIR(status.st_mode) ? " is a folder, not a file" : " is not a regular file"));
  }
  return file;
}

File File::open(const fs::path& path) {
  std::optional<File> file = open_if_exists(path);
  if (!file) throw NotFound(concat(path, " does not exist"));
  return std::move(*file);
}

File File::open_to_write(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) throw_errno("open", path);
  return {descriptor, path};
}

File File::open_private(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (descriptor < 0) throw_errno("open", path);
  return {descriptor, path};
}

File File::temporary(const fs::path& folder) {
  const fs::path name = hidden_name_in(folder.empty() ? temporary_folder() : folder);
  const int descriptor = ::open(name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) {
    throw IoError(concat("cannot create a temporary file in ", name.parent_path(), ": ",
                         std::generic_category().message(errno),
                         folder.empty() ? "; set TMPDIR" : ""));
  }
  ::unlink(name.c_str());
  return {descriptor, name};
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() { close_descriptor(); }

void File::close_descriptor() {
  if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
}

FileStamp File::stamp() const {
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0) throw_errno("inspect", path_);
  return stamp_from(status);
}

void File::read(uint64_t offset, MutableByteView out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno("read", path_);
    if (count == 0) throw IoError(concat(path_, " became shorter while it was being read"));
    out = out.subspan(count);
    offset += count;
  }
}

void File::write(uint64_t offset, ByteView bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno("write", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::write(const Blob& blob) const {
  constexpr uint64_t kBufferBytes = 1 << 20;
  const uint64_t size = blob.size();
  Buffer<uint8_t> buffer;
  for (uint64_t offset = 0; offset < size; offset += kBufferBytes) {
    check_interrupt();
    const MutableByteView filled = buffer.reset(std::min(kBufferBytes, size - offset));
    blob.read(offset, filled);
    write(offset, filled);
  }
}

bool File::clone(const File& other, uint64_t offset, uint64_t size) const {
  const file_clone_range range = {other.descriptor_, offset, size, offset};
  return ::ioctl(descriptor_, FICLONERANGE, &range) == 0;
}

void File::write_back(uint64_t offset, uint64_t size) const {
  ::sync_file_range(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(size),
                    SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) throw_errno("write", path_);
}

void File::discard(uint64_t offset, uint64_t size) const {
  ::fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
}

struct PendingFile::Opened {
  int descriptor;
  fs::path name;
};

PendingFile::Opened PendingFile::open_pending(const fs::path& path, unsigned permissions) {
  if (is_folder(path)) throw InvalidArgument(concat(path, " is a folder; name a file"));
  struct stat status = {};
  if (::lstat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode) && !S_ISLNK(status.st_mode)) {
    throw InvalidArgument(concat(path, " is not a regular file, so it cannot be replaced"));
  }
  const fs::path folder = folder_of(path);
  // A nameless file is linked through /proc.
  if (::access("/proc/self/fd", X_OK) == 0) {
    const int nameless = ::open(folder.c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, permissions);
    if (nameless >= 0) return {nameless, {}};
  }
  fs::path name = hidden_name_in(folder);
  const int named = ::open(name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, permissions);
  if (named < 0) throw_errno("create a file in", folder);
  return {named, std::move(name)};
}

PendingFile::PendingFile(const fs::path& path, unsigned permissions)
    : PendingFile(open_pending(path, permissions), path) {}

PendingFile::PendingFile(Opened opened, const fs::path& path)
    : File(opened.descriptor, path), temporary_name_(std::move(opened.name)) {}

PendingFile::PendingFile(PendingFile&& other) noexcept
    : File(static_cast<File&&>(other)), temporary_name_(std::exchange(other.temporary_name_, {})) {}

PendingFile::~PendingFile() {
  if (!temporary_name_.empty()) ::unlink(temporary_name_.c_str());
}

bool PendingFile::link_to(const fs::path& name) const {
  const std::string source =
      temporary_name_.empty() ? concat("/proc/self/fd/", descriptor()) : temporary_name_.native();
  if (::linkat(AT_FDCWD, source.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) {
    return true;
  }
  if (errno == EEXIST) return false;
  if (errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP) {
    throw IoError(concat("cannot create ", name,
                         ": its file system has no hard links, which create-only writes need; for "
                         "a stream with one publisher, set single_writer (--single-writer)"));
  }
  throw_errno("create", name);
}

void PendingFile::close() {
  if (descriptor() < 0) return;
  struct stat old = {};
  if (::lstat(path().c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
    ::fchmod(descriptor(), old.st_mode & 0777);
  }
  sync();
  while (temporary_name_.empty()) {
    const fs::path name = hidden_name_in(folder_of(path()));
    if (link_to(name)) temporary_name_ = name;
  }
  close_descriptor();
}

void PendingFile::replace() {
  close();
  rename_file(temporary_name_, path());
  temporary_name_.clear();
}

bool PendingFile::create() {
  sync();
  if (!link_to(path())) return false;
  sync_names(folder_of(path()));
  return true;
}

PendingFolder::PendingFolder(const fs::path& path)
    : path_(path.has_filename() ? path : path.parent_path()),
      staging_(hidden_name_in(folder_of(path_))) {
  if (is_present(path_) && !(is_folder(path_) && list_folder(path_).empty())) {
    throw InvalidArgument(concat(path_, " already exists; name a new or empty folder"));
  }
  if (::mkdir(staging_.c_str(), 0777) != 0) throw_errno("create a folder in", folder_of(path_));
}

PendingFolder::~PendingFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

void PendingFolder::commit() {
  if (::rename(staging_.c_str(), path_.c_str()) != 0) throw_errno("create", path_);
  sync_names(folder_of(path_));
}

Bytes read_file(const fs::path& path, uint64_t limit) {
  const File file = File::open(path);
  if (file.size() > limit) {
    throw InvalidArgument(concat(path, " has ", file.size(), " bytes; the limit is ", limit));
  }
  return file.read_all();
}

bool has_content(const fs::path& path, ByteView bytes) {
  const std::optional<File> file = File::open_if_exists(path);
  return file && file->size() == bytes.size() && std::ranges::equal(file->read_all(), bytes);
}

void replace_file(const fs::path& path, ByteView bytes) {
  PendingFile file(path);
  file.write(0, bytes);
  file.replace();
}

void rename_file(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw_errno("replace", to);
  sync_names(folder_of(to));
}

void create_folders(const fs::path& folder) {
  if (folder.empty() || is_folder(folder)) return;
  create_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && (errno != EEXIST || !is_folder(folder))) {
    throw_errno("create the folder", folder);
  }
  sync_names(folder_of(folder));
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) throw_errno("remove", path);
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw IoError(concat("cannot list ", folder, ": ", error.message()));
  }
  std::ranges::sort(names);
  return names;
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool is_present(const fs::path& path) {
  struct stat status = {};
  return ::lstat(path.c_str(), &status) == 0;
}

}  // namespace weightpulse
