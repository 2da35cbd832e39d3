// Preloaded into the CLI, this makes the Nth file operation go wrong. INJECT_AT is N, and INJECT is
// "kill", "EIO", "full" (no space from then on), "short" (a partial read or write) or "cut" (a read
// that finds the file truncated), or "power": a kill, after which every other write that was not
// synced is lost. It reports on stderr when the moment comes.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

template <typename Result = int, typename... Arguments>
Result real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

ino_t inode_of(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status.st_ino;
}

/// What a write that is not yet durable has replaced.
struct Overwritten {
  int file;
  off_t at;
  std::string bytes;
};
std::vector<Overwritten> unsynced;

void note_write(int file, size_t size, off_t at) {
  if (setting("INJECT") != "power") return;
  Overwritten& old = unsynced.emplace_back(dup(file), at, std::string(size, '\0'));
  real<ssize_t>("pread", file, old.bytes.data(), size, at);
}

void cut_power() {
  for (size_t i = 0; i < unsynced.size(); i += 2) {
    const auto& [file, at, bytes] = unsynced[i];
    real<ssize_t>("pwrite", file, bytes.data(), bytes.size(), at);
  }
}

/// Returns whether the call must fail, and halves `size` if it must fall short.
bool fails(bool needs_space, size_t* size = nullptr) {
  static std::atomic<long> count = 0;
  static const long at = std::stol(std::string(setting("INJECT_AT")));
  const std::string_view kind = setting("INJECT");
  const long number = ++count;
  if (number == at) std::fputs("injected\n", stderr);
  if (kind == "full" ? number < at || !needs_space : number != at) return false;
  cut_power();
  if (kind == "kill" || kind == "power") std::raise(SIGKILL);
  if (kind == "short" && size != nullptr) *size = (*size + 1) / 2;
  if (kind == "cut" && size != nullptr && !needs_space) *size = 0;
  if (kind == "short" || kind == "cut") return false;
  errno = kind == "full" ? ENOSPC : EIO;
  return true;
}

}  // namespace

// The names of the parameters are not those of the system's headers.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return fails((flags & 3) != 0) ? -1 : real("open", path, flags, mode);
}
ssize_t pread(int file, void* out, size_t size, off_t at) {
  return fails(false, &size) ? -1 : real<ssize_t>("pread", file, out, size, at);
}
ssize_t pwrite(int file, const void* bytes, size_t size, off_t at) {
  if (fails(true, &size)) return -1;
  note_write(file, size, at);
  return real<ssize_t>("pwrite", file, bytes, size, at);
}
int fsync(int file) {
  if (fails(true)) return -1;
  std::erase_if(unsynced, [&](const auto& old) { return inode_of(old.file) == inode_of(file); });
  return real("fsync", file);
}
int flock(int file, int how) { return fails(false) ? -1 : real("flock", file, how); }
int mkdir(const char* path, mode_t mode) { return fails(true) ? -1 : real("mkdir", path, mode); }
int unlink(const char* path) { return fails(false) ? -1 : real("unlink", path); }
int rename(const char* from, const char* to) { return fails(true) ? -1 : real("rename", from, to); }
int link(const char* from, const char* to) { return fails(true) ? -1 : real("link", from, to); }
int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return fails(true) ? -1 : real("linkat", from_folder, from, to_folder, to, flags);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
