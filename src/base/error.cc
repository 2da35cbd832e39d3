#include <weightpulse/error.h>

namespace weightpulse {

std::string_view to_string(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument: return "InvalidArgument";
    case ErrorKind::kNotFound: return "NotFound";
    case ErrorKind::kBaseMismatch: return "BaseMismatch";
    case ErrorKind::kSchemaMismatch: return "SchemaMismatch";
    case ErrorKind::kCorruptData: return "CorruptData";
    case ErrorKind::kUnsupportedFormat: return "UnsupportedFormat";
    case ErrorKind::kIoError: return "IoError";
    case ErrorKind::kStoreError: return "StoreError";
    case ErrorKind::kConflict: return "Conflict";
    case ErrorKind::kTrustError: return "TrustError";
    case ErrorKind::kCancelled: return "Cancelled";
  }
  return "Error";
}

}  // namespace weightpulse
