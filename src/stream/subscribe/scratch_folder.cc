#include "stream/subscribe/scratch_folder.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/text.h"

namespace weightpulse {
namespace {

std::string prefix() { return concat("weightpulse-copy-", ::geteuid(), "-"); }

bool is_our_folder(const fs::path& path) {
  struct stat facts = {};
  return ::lstat(path.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode) &&
         facts.st_uid == ::geteuid();
}

void remove_unless_held(const fs::path& path) {
  try {
    if (const auto lock = is_our_folder(path) ? PathLock::try_take(path) : nullptr) {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): another process has just removed it.
  }
}

}  // namespace

fs::path ScratchFolder::find_room(uint64_t room) {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  for (const fs::path& parent : {fs::path("/dev/shm"), temporary}) {
    if (::access(parent.c_str(), W_OK) != 0) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(parent, error)) {
      if (entry.path().filename().string().starts_with(prefix())) remove_unless_held(entry.path());
    }
    const fs::space_info space = fs::space(parent, error);
    if (!error && space.available >= room) return parent;
  }
  throw IoError(concat("the model needs a host copy, but neither /dev/shm nor ", temporary, " has ",
                       room, " bytes free; name a folder as host_copy"));
}

ScratchFolder::ScratchFolder(const fs::path& parent, const std::string& name)
    : path_(parent / (prefix() + name)), owner_(::getpid()) {
  // Until the lease is held, another process may take the folder for abandoned.
  for (int tries = 0; tries < 100 && !(lease_ && is_our_folder(path_)); ++tries) {
    ::mkdir(path_.c_str(), S_IRWXU);
    lease_ = is_our_folder(path_) ? PathLock::share(path_) : nullptr;
  }
  if (!lease_) throw IoError(concat("cannot make the folder ", path_));
  start_watcher();
}

/// Engines end their workers by signals. Without a watcher, the folder would outlive them.
void ScratchFolder::start_watcher() {
  std::array<int, 2> ends = {};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return;
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO})
    ::posix_spawn_file_actions_addopen(&actions, output, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  std::array<std::string, 4> words = {"sh", "-c", R"(read -r line; exec rm -rf -- "$0")", path_};
  std::array<char*, 5> arguments = {words[0].data(), words[1].data(), words[2].data(),
                                    words[3].data(), nullptr};
  if (::posix_spawn(&watcher_, "/bin/sh", &actions, &attributes, arguments.data(), environ) != 0)
    watcher_ = 0;
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[0]);
  to_watcher_ = ends[1];
}

ScratchFolder::~ScratchFolder() {
  if (watcher_ != 0 && owner_ == ::getpid()) {
    ::kill(watcher_, SIGKILL);
    ::waitpid(watcher_, nullptr, 0);
  }
  if (to_watcher_ >= 0) ::close(to_watcher_);
  lease_.reset();
  remove_unless_held(path_);
}

}  // namespace weightpulse
