#include "page/page.h"

#include <iomanip>

#include "base/text.h"

namespace weightpulse {
namespace {

constexpr std::string_view kPageHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body{font:15px/1.5 system-ui,sans-serif;color:#1d2430;max-width:1100px;margin:2em auto;padding:0 1em}
#verdict{font-size:1.15em;background:#eef3f9;border-left:4px solid #0b63b6;padding:.7em 1em}
dl{display:grid;grid-template-columns:max-content 1fr;gap:.2em 1.5em}dt{font-weight:600}dd{margin:0}
main{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr));gap:1.5em}
figure{margin:0}figcaption{font-weight:600}.legend{font-size:13px;min-height:1.5em}.legend span{margin-right:.6em}
text{font-size:11px;fill:#4a5568}.grid{stroke:#dde2e8}
polyline{fill:none;stroke:currentColor;stroke-width:1.5}circle{fill:currentColor}
.c0{color:#0b63b6}.c1{color:#c2570c}.c2{color:#177a4c}.c3{color:#a3318f}.c4{color:#7a6400}.c5{color:#4a5568}
summary{font-weight:600;margin-top:1.2em;cursor:pointer}details{overflow-x:auto}
table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th,td{padding:.15em .6em;text-align:right;border-bottom:1px solid #e6eaef;white-space:nowrap}
th:first-child,td:first-child{text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:12em}
main~table{margin-top:1.5em}.words{text-align:left;white-space:normal;overflow-wrap:anywhere}
</style>
)";

}  // namespace

std::string page_start(std::string_view title, std::string_view head) {
  return concat(kPageHead, head, "<title>", title, "</title>\n<h1>", title, "</h1>\n");
}

std::string round_number(double value) {
  const int decimals =
      value <= 0 ? 0 : std::max(0, 2 - static_cast<int>(std::floor(std::log10(value))));
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string with_prefix(double value, std::string_view unit) {
  std::string_view prefixes = " kMGTPE";
  for (; value >= 999.5 && prefixes.size() > 1; prefixes.remove_prefix(1)) value /= 1000;
  return concat(round_number(value), " ", trim(prefixes.substr(0, 1)), unit);
}

}  // namespace weightpulse
