#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace weightpulse {

#pragma GCC visibility push(default)

/// What went wrong, grouped by what the caller does next. The value is the CLI's exit code.
enum class ErrorKind {
  kInvalidArgument = 2,    ///< Fix the call.
  kNotFound = 3,           ///< The file, stream or version does not exist.
  kBaseMismatch = 4,       ///< The weights are not the patch's base.
  kSchemaMismatch = 5,     ///< Tensor names, dtypes, shapes or ties differ.
  kCorruptData = 6,        ///< The bytes are damaged; fetch them again.
  kUnsupportedFormat = 7,  ///< Another kind of file, or a newer format.
  kIoError = 8,            ///< A local file could not be read or written.
  kStoreError = 9,         ///< The store refused, or stayed unavailable past the deadline.
  kConflict = 10,          ///< Somebody else changed the stream or the target.
  kTrustError = 11,        ///< A signature, secret or freshness check failed.
  kCancelled = 12,         ///< An InterruptScope asked to stop.
};

/// The name of the kind's exception class, such as "BaseMismatch".
std::string_view to_string(ErrorKind kind);

/// The base of every exception that the library raises.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

template <ErrorKind Kind>
class ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& message) : Error(Kind, message) {}
};

using InvalidArgument = ErrorOf<ErrorKind::kInvalidArgument>;
using NotFound = ErrorOf<ErrorKind::kNotFound>;
using BaseMismatch = ErrorOf<ErrorKind::kBaseMismatch>;
using SchemaMismatch = ErrorOf<ErrorKind::kSchemaMismatch>;
using CorruptData = ErrorOf<ErrorKind::kCorruptData>;
using UnsupportedFormat = ErrorOf<ErrorKind::kUnsupportedFormat>;
using IoError = ErrorOf<ErrorKind::kIoError>;
using StoreError = ErrorOf<ErrorKind::kStoreError>;
using Conflict = ErrorOf<ErrorKind::kConflict>;
using TrustError = ErrorOf<ErrorKind::kTrustError>;
using Cancelled = ErrorOf<ErrorKind::kCancelled>;

/// A GPU is full, or the host has no more memory to pin for it. The call may succeed later.
class OutOfMemory : public IoError {
 public:
  using IoError::IoError;
};

#pragma GCC visibility pop

}  // namespace weightpulse
