#pragma once

#include <weightpulse/bytes.h>

#include <filesystem>
#include <optional>
#include <string>

namespace weightpulse {

namespace fs = std::filesystem;

/// Throws for the current `errno`: NotFound for ENOENT, and otherwise IoError.
[[noreturn]] void throw_errno(std::string_view action, const fs::path& path);

inline constexpr size_t kPageBytes = 4096;

/// What the file system says of a file. Writing, linking or replacing the file changes its stamp.
struct FileStamp {
  std::pair<uint64_t, uint64_t> identity;  ///< The device and the inode.
  uint64_t size;
  std::pair<int64_t, int64_t> written;  ///< Seconds and nanoseconds.
  /// The ctime, which also shows a change that restores `written`.
  std::pair<int64_t, int64_t> touched;
  uint64_t links;
  bool operator==(const FileStamp&) const = default;
};

/// Follows links. Empty if no file is there.
std::optional<FileStamp> stamp_of(const fs::path& path);

/// An open file, used through positioned reads and writes, so threads may share it.
class File : public Blob {
 public:
  /// Opens a regular file for reading, following links.
  static File open(const fs::path& path);
  static std::optional<File> open_if_exists(const fs::path& path);
  /// Opens an existing file for reading and writing. Does not follow a symbolic link.
  static File open_to_write(const fs::path& path);
  /// Opens a file for reading and writing. A missing file is created, for its owner only.
  static File open_private(const fs::path& path);
  /// An empty, nameless file in `folder` or `temporary_folder()`, which vanishes when closed.
  static File temporary(const fs::path& folder = {});

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File() override;

  const fs::path& path() const { return path_; }
  FileStamp stamp() const;
  uint64_t size() const override { return stamp().size; }
  void read(uint64_t offset, MutableByteView out) const override;
  void write(uint64_t offset, ByteView bytes) const;
  /// Writes all of `blob` from the start of the file.
  void write(const Blob& blob) const;
  /// Shares a range of whole pages with the same range of `other`, copy-on-write. Returns false if
  /// the file system cannot clone.
  bool clone(const File& other, uint64_t offset, uint64_t size) const;
  /// Starts writing a finished range to disk, so that little is left for `sync`.
  void write_back(uint64_t offset, uint64_t size) const;
  /// Makes all that was written durable.
  void sync() const;
  /// Frees the disk space of a range, if the file system can punch holes.
  void discard(uint64_t offset, uint64_t size) const;

 protected:
  File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}
  int descriptor() const { return descriptor_; }
  void close_descriptor();

 private:
  int descriptor_;
  fs::path path_;
};

/// A file that appears at its path whole and durable, or not at all. Where the file system
/// allows, the file has no name until then, so even a killed process leaves nothing behind.
class PendingFile : public File {
 public:
  explicit PendingFile(const fs::path& path, unsigned permissions = 0666);
  PendingFile(PendingFile&& other) noexcept;
  PendingFile& operator=(PendingFile&&) = delete;
  ~PendingFile() override;

  /// Ends the writing, and leaves the file under a hidden name. Only `replace` may follow.
  void close();
  /// Moves the file to its path, with the permissions of any file that it replaces. Replaces a
  /// link, not the link's target.
  void replace();
  /// Gives the file its path. Returns false, and changes nothing, if the path exists.
  bool create();

 private:
  struct Opened;
  PendingFile(Opened opened, const fs::path& path);
  static Opened open_pending(const fs::path& path, unsigned permissions);
  bool link_to(const fs::path& name) const;

  fs::path temporary_name_;
};

/// A folder that is filled under a hidden name and then appears whole, or not at all.
class PendingFolder {
 public:
  explicit PendingFolder(const fs::path& path);
  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;
  ~PendingFolder();

  const fs::path& staging() const { return staging_; }
  /// Fails unless the path is free or an empty folder.
  void commit();

 private:
  fs::path path_;
  fs::path staging_;
};

/// Throws InvalidArgument if `path` is a URL, also one that has lost a slash, as in "s3:/bucket".
void refuse_url(const fs::path& path);
/// The local path that a user means by `path`: a leading ~ is the home folder, as in a shell,
/// unless the path exists as it is. Throws InvalidArgument for a URL.
fs::path local_path(const fs::path& path);
/// TMPDIR, or /var/tmp.
fs::path temporary_folder();
/// Removes the hidden files that killed writers left. Nobody may be writing to the folder.
void remove_pending_files(const fs::path& folder);

/// The whole of a small file. Throws InvalidArgument past `limit` bytes.
Bytes read_file(const fs::path& path, uint64_t limit);
/// Whether a file is at `path`, and holds exactly `bytes`.
bool has_content(const fs::path& path, ByteView bytes);
void replace_file(const fs::path& path, ByteView bytes);
/// Durably takes the place of any file at `to`, in the same folder.
void rename_file(const fs::path& from, const fs::path& to);
void create_folders(const fs::path& folder);
/// Makes the folder's entries durable, by an fsync of the folder.
void sync_names(const fs::path& folder);
/// Removes a file or link if it is there.
void remove_file(const fs::path& path);
/// The names in `folder`, sorted; none if it does not exist.
std::vector<std::string> list_folder(const fs::path& folder);
/// Unlike their std::filesystem namesakes, these answer false on any error.
bool is_folder(const fs::path& path);
bool is_present(const fs::path& path);

}  // namespace weightpulse
