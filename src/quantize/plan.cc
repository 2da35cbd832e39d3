#include "quantize/plan.h"

#include "base/text.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

using kernels::Number;
using kernels::Part;
using kernels::Scaling;

[[noreturn]] void refuse(const TensorInfo& tensor, std::string_view why) {
  throw InvalidArgument(concat("tensor ", quote(tensor.name), " ", why));
}

std::string shape_key(const TensorInfo& tensor) {
  return concat(last_word(tensor.name), describe({{}, DType::kU8, tensor.shape}));
}

/// Whether each expert's matrices have their inputs as rows. The two shapes show that, as the
/// gate and up projections together are twice as wide as the down projection.
bool is_transposed(const TensorInfo& gate_up, const TensorInfo& down) {
  return gate_up.shape[2] == 2 * down.shape[1] && gate_up.shape[1] == down.shape[2];
}

/// Sets which rows of `matrix` this rank holds, if the matrix starts at element `start` of the
/// input and has `span` elements. Returns the place of those rows in the input's bytes.
uint64_t hold_rows(kernels::Matrix& matrix, const Input& input, uint64_t start, uint64_t span) {
  const unsigned size = element_bytes(input.whole().dtype);
  const uint64_t from = std::clamp(input.offset() / size, start, start + span) - start;
  const uint64_t to =
      std::clamp((input.offset() + input.size()) / size, start, start + span) - start;
  const bool is_by_rows = matrix.column_stride == 0;
  if (is_by_rows ? from % matrix.columns != 0 || to % matrix.columns != 0
                 : from != to && to - from != span)
    refuse(input.whole(), "is sharded within a row, so it has no scales");
  matrix.first = is_by_rows ? from / matrix.columns : 0;
  matrix.end = is_by_rows ? to / matrix.columns : from == to ? 0 : matrix.rows;
  return (start + from) * size - input.offset();
}

DType codes_dtype(const kernels::Format& format) {
  if (format.code == Number::kInteger) return format.is_packed ? DType::kI32 : DType::kI8;
  return format.is_packed ? DType::kU8 : DType::kF8E4M3;
}

DType dtype_of(Number number) {
  constexpr std::array kDtypes = {DType::kF32, DType::kBF16, DType::kF16, DType::kU8,
                                  DType::kF8E4M3};
  return kDtypes.at(static_cast<size_t>(number));
}

}  // namespace

Number number_of(DType dtype) {
  return dtype == DType::kF32 ? Number::kF32 : dtype == DType::kF16 ? Number::kF16 : Number::kBf16;
}

Planner::Planner(Recipe recipe, Cast cast, std::shared_ptr<const ModelDescription> model)
    : owner_(std::move(recipe)),
      recipe_(owner_.details()),
      cast_(recipe_.cast_for(std::move(cast))),
      model_(model ? std::move(model) : std::make_shared<ModelDescription>()) {}

const Scheme* Planner::choose_scheme(const TensorInfo& tensor) const {
  if (tensor.name.find(".base_layer.") != std::string::npos)
    refuse(tensor, R"(is within a PEFT adapter; pass the model, with peft="merged")");
  std::optional<Layer> layer = layer_of(tensor, *model_);
  const TensorInfo* stored = recipe_.find(tensor.name);
  if (!layer || (stored != nullptr && is_plain_float(stored->dtype))) return nullptr;
  if (!recipe_.rollout.empty() && !layer->has_experts) layer->kind = LayerKind::kLinear;
  const Scheme* scheme = recipe_.scheme_for(*layer);
  if (scheme != nullptr && layer->kind == LayerKind::kEmbedding) {
    throw InvalidArgument(
        concat("the recipe quantises the embedding ", quote(tensor.name), "; ignore that layer"));
  }
  return scheme;
}

const Scheme* Planner::scheme_for(const TensorInfo& tensor) {
  if (tensor.elements() == 0 || (tensor.shape.size() != 2 && tensor.shape.size() != 3))
    return nullptr;
  const auto found = schemes_.find(tensor.name);
  return found != schemes_.end() ? found->second : schemes_[tensor.name] = choose_scheme(tensor);
}

void Planner::note(const TensorInfo& tensor) {
  if (tensor.shape.size() != 3) return;
  fused_[tensor.name] = tensor;
  const std::string experts = owner_of(tensor.name);
  const auto down = fused_.find(experts + ".down_proj");
  for (const char* word : {".gate_up_proj", ".gate_proj", ".up_proj"}) {
    const auto up = fused_.find(experts + word);
    if (up == fused_.end() || down == fused_.end()) continue;
    const bool is_turned = is_transposed(up->second, down->second);
    transposed_[shape_key(up->second)] = transposed_[shape_key(down->second)] = is_turned;
  }
}

bool Planner::lacks_orientation(const TensorInfo& tensor) {
  return tensor.shape.size() == 3 && scheme_for(tensor) != nullptr &&
         !transposed_.contains(shape_key(tensor));
}

TensorPlan Planner::plan(Input input) {
  TensorPlan plan = {std::move(input)};
  const TensorInfo& tensor = plan.input.whole();
  const Scheme* scheme = scheme_for(tensor);
  if (scheme == nullptr) {
    plan_copy(plan);
  } else if (!is_plain_float(tensor.dtype)) {
    refuse(tensor, concat("is ", framework_name(tensor.dtype),
                          ", but a recipe takes floats of 16 or 32 bits; weights that are "
                          "quantised already need none"));
  } else if (tensor.dtype == DType::kF32 && cast_.keeps(tensor.name)) {
    refuse(tensor, concat("must stay float32, but the recipe quantises it; add its layer to ",
                          recipe_.skip_list()));
  } else if (tensor.shape.size() == 3) {
    plan_experts(plan, *scheme);
  } else {
    plan_matrix(plan, *scheme);
  }
  for (const Output& output : plan.outputs) {
    const TensorInfo* stored = recipe_.find(output.whole.name);
    if (recipe_.rollout.empty() || (stored != nullptr && *stored == output.whole)) continue;
    throw SchemaMismatch(concat("the recipe gives tensor ", quote(output.whole.name), " as ",
                                describe(output.whole), ", but ", recipe_.folder, " has ",
                                stored != nullptr ? describe(*stored) : "no such tensor"));
  }
  return plan;
}

void Planner::plan_copy(TensorPlan& plan) const {
  TensorInfo whole = plan.input.whole();
  const unsigned given = element_bytes(whole.dtype);
  const TensorInfo* stored = recipe_.find(whole.name);
  if (stored != nullptr && is_plain_float(stored->dtype) && is_plain_float(whole.dtype)) {
    whole.dtype = stored->dtype;
  } else if (whole.dtype == DType::kF32 && !cast_.keeps(whole.name)) {
    whole.dtype = cast_.dtype;
  }
  const unsigned size = element_bytes(whole.dtype);
  plan.outputs.push_back({std::move(whole), plan.input.offset() / given * size,
                          plan.input.size() / given * size, Output::Copied()});
}

kernels::Matrix Planner::matrix_for(const TensorInfo& given, const TensorInfo& published,
                                    const Scheme& scheme) const {
  const uint64_t rows = published.shape.end()[-2];
  const uint64_t columns = published.shape.back();
  if (std::max(rows, columns) > 1 << 28) refuse(given, "has too many rows or columns to quantise");
  kernels::Format format = scheme.format;
  if (scheme.has_groups && columns % format.width != 0) {
    refuse(given, concat("has ", columns, " columns, which groups of ", format.width,
                         " do not divide; choose another group_size, or ignore the layer"));
  }
  if (format.width == 0) format.width = columns;
  // Rounding first hides the small changes that an unquantised stream would hide too.
  const DType rounded = given.dtype == DType::kF32 ? cast_.dtype : given.dtype;
  format.weights = number_of(recipe_.rollout.empty() ? rounded : recipe_.usual.value_or(rounded));
  const TensorInfo* stored = recipe_.find(scheme.scales_name(published.name));
  const bool is_in_f32 = scheme.naming == Scheme::Naming::kScaleInverse;
  if (format.scaling == Scaling::kUnderGlobal) {
    format.scale = Number::kE4M3;
  } else if (format.scaling == Scaling::kNearestPower || scheme.naming == Scheme::Naming::kBlocks) {
    format.scale = Number::kE8M0;
  } else if (stored != nullptr && is_plain_float(stored->dtype)) {
    format.scale = number_of(stored->dtype);
  } else if (stored != nullptr && is_in_f32) {
    format.scale = Number::kE8M0;
    format.scaling = Scaling::kPowerAbove;
  } else {
    format.scale = is_in_f32 ? Number::kF32 : format.weights;
  }
  return {format, static_cast<uint32_t>(rows), static_cast<uint32_t>(columns), 0,
          0,      number_of(given.dtype)};
}

void Planner::plan_matrix(TensorPlan& plan, const Scheme& scheme) const {
  const TensorInfo& tensor = plan.input.whole();
  kernels::Matrix matrix = matrix_for(tensor, tensor, scheme);
  const uint64_t start = hold_rows(matrix, plan.input, 0, tensor.elements());
  if (matrix.first == matrix.end) return;
  plan.matrices.push_back({tensor.name, matrix, start});
  add_outputs(plan, tensor, scheme, 0, 0);
}

void Planner::plan_experts(TensorPlan& plan, const Scheme& scheme) const {
  const TensorInfo& tensor = plan.input.whole();
  const auto orientation = transposed_.find(shape_key(tensor));
  const std::string experts = owner_of(tensor.name);
  if (orientation == transposed_.end()) {
    refuse(tensor, concat("holds fused experts, whose layout is known only for a down_proj beside "
                          "a gate_up_proj or an up_proj; add ",
                          quote(experts), " to ", recipe_.skip_list()));
  }
  const bool is_turned = orientation->second;
  const uint64_t outputs = tensor.shape[is_turned ? 2 : 1];
  const uint64_t inputs = tensor.shape[is_turned ? 1 : 2];
  const bool has_halves = last_word(tensor.name) == "gate_up_proj";
  const bool is_fused = recipe_.rollout.empty()
                            ? scheme.naming != Scheme::Naming::kCompressed
                            : recipe_.find(scheme.codes_name(tensor.name)) != nullptr;
  // `rows` of an expert's matrix, from row `top` on, become a matrix of their own.
  const auto add_matrix = [&](const TensorInfo& published, kernels::Matrix matrix, uint64_t expert,
                              uint64_t top, bool turns) {
    matrix.column_stride = turns ? tensor.shape[2] : 0;
    const uint64_t start = expert * outputs * inputs + (turns ? 0 : top * matrix.columns);
    const uint64_t place =
        hold_rows(matrix, plan.input, start,
                  turns ? outputs * inputs : uint64_t{matrix.rows} * matrix.columns);
    if (matrix.first == matrix.end) return false;
    plan.matrices.push_back(
        {published.name, matrix, place + (turns ? top * element_bytes(tensor.dtype) : 0)});
    return true;
  };

  if (!is_fused) {
    const std::vector<std::string_view> words =
        has_halves ? std::vector<std::string_view>{"gate_proj", "up_proj"}
                   : std::vector{last_word(tensor.name)};
    const uint64_t rows = outputs / words.size();
    for (uint64_t expert = 0; expert < tensor.shape[0]; ++expert) {
      for (size_t half = 0; half < words.size(); ++half) {
        const TensorInfo published = {concat(experts, ".", expert, ".", words[half], ".weight"),
                                      tensor.dtype,
                                      {rows, inputs}};
        if (add_matrix(published, matrix_for(tensor, published, scheme), expert, half * rows,
                       is_turned))
          add_outputs(plan, published, scheme, plan.matrices.size() - 1, 0);
      }
    }
    return;
  }

  const TensorInfo* gate_up = recipe_.find(experts + ".gate_up_proj");
  const TensorInfo* down = recipe_.find(experts + ".down_proj");
  const bool ends_turned =
      gate_up != nullptr && down != nullptr && gate_up->shape.size() == 3 && down->shape.size() == 3
          ? is_transposed(*gate_up, *down)
          : is_turned && scheme.naming != Scheme::Naming::kBlocks;
  TensorInfo published = {tensor.name, tensor.dtype, {tensor.shape[0], outputs, inputs}};
  Scheme turned = scheme;
  if (ends_turned) {
    std::swap(published.shape[1], published.shape[2]);
    std::swap(turned.format.height, turned.format.width);
  }
  if (has_halves && outputs / 2 % scheme.format.height != 0) {
    refuse(tensor, concat("has gate and up projections of ", outputs / 2, " rows, which blocks of ",
                          scheme.format.height, " do not divide; choose another block size"));
  }
  const kernels::Matrix matrix = matrix_for(tensor, published, turned);
  uint64_t earlier = 0;
  for (uint64_t expert = 0; expert < tensor.shape[0]; ++expert) {
    add_matrix(published, matrix, expert, 0, ends_turned != is_turned);
    earlier += plan.matrices.empty() ? 1 : 0;
  }
  if (!plan.matrices.empty()) add_outputs(plan, published, scheme, 0, earlier);
}

void Planner::add_outputs(TensorPlan& plan, const TensorInfo& published, const Scheme& scheme,
                          size_t first, uint64_t earlier_matrices) const {
  const kernels::Matrix& matrix = plan.matrices[first].matrix;
  const kernels::Format& format = matrix.format;
  const size_t count = plan.matrices.size() - first;
  const auto add = [&](Part part, std::string name, DType dtype) {
    const uint64_t rows = matrix.rows_of(part, matrix.rows);
    const uint64_t row = matrix.row_bytes(part);
    TensorInfo whole = {std::move(name), dtype, published.shape};
    whole.shape.end()[-2] = rows;
    whole.shape.back() = row / element_bytes(dtype);
    if (part == Part::kCodes && scheme.naming == Scheme::Naming::kBlocks) {
      whole.shape.back() = matrix.across();
      whole.shape.push_back(row / matrix.across());
    }
    // A row of the part that covers several rows of the matrix goes to the rank with the first.
    const uint64_t from = earlier_matrices * rows + matrix.rows_of(part, matrix.first);
    const uint64_t to = (earlier_matrices + count - 1) * rows +
                        matrix.rows_of(part, plan.matrices.back().matrix.end);
    if (from == to) return;
    plan.outputs.push_back(
        {std::move(whole), from * row, (to - from) * row, Output::Coded{part, first, count}});
  };
  const std::string& name = published.name;
  const TensorInfo* stored = recipe_.find(scheme.scales_name(name));
  const bool is_e8m0 =
      format.scale == Number::kE8M0 && stored != nullptr && stored->dtype == DType::kF8E8M0;
  add(Part::kCodes, scheme.codes_name(name), codes_dtype(format));
  add(Part::kScales, scheme.scales_name(name), is_e8m0 ? DType::kF8E8M0 : dtype_of(format.scale));
  if (format.scaling == Scaling::kRange) {
    add(Part::kZeros, name + "_zero_point", format.is_packed ? DType::kI32 : DType::kI8);
  } else if (recipe_.find(name + "_zero_point") != nullptr) {
    throw SchemaMismatch(concat(recipe_.folder, " has ", quote(name + "_zero_point"),
                                ", but its recipe is symmetric"));
  }
  if (format.scaling == Scaling::kUnderGlobal && !recipe_.global_scales.contains(name))
    throw SchemaMismatch(
        concat(recipe_.folder, " has no F32 scalar ", quote(name + "_global_scale")));

  if (matrix.first != 0 || earlier_matrices != 0) return;
  if (format.is_packed && format.code == Number::kInteger) {
    Bytes shape(16);
    store(shape.data(), std::array<int64_t, 2>{matrix.rows, matrix.columns});
    plan.outputs.push_back({{name + "_shape", DType::kI64, {2}}, 0, shape.size(), shape});
  }
  if (format.scaling == Scaling::kUnderGlobal)
    plan.outputs.push_back({*recipe_.find(name + "_global_scale"), 0, 4, Output::Global{first}});
  for (auto [held, end] = recipe_.held.equal_range(name); held != end; ++held)
    plan.outputs.push_back({held->second.info, 0, held->second.bytes.size(), held->second.bytes});
}

void Planner::check_step(const Schema& published) const {
  const auto has = [&](const std::string& name) {
    return find_tensor(published, name).has_value();
  };
  for (const TensorInfo& tensor : published) {
    // With biases come gate and up rows that alternate, which only gpt-oss's own format keeps.
    const std::string weights = owner_of(tensor.name) + ".gate_up_proj";
    const std::optional<size_t> t = find_tensor(published, weights);
    if (tensor.name == weights + "_bias" && !has(weights + "_blocks") &&
        !(t && is_plain_float(published[*t].dtype))) {
      refuse(tensor, concat(R"(shows experts that loaders take only as "mxfp4"; use that )",
                            "quant_method, or add ", quote(owner_of(weights)), " to ",
                            recipe_.skip_list()));
    }
  }
  if (!recipe_.rollout.empty()) {
    // A trainer may lack whole layers, as transformers lacks a draft head.
    std::set<std::string> layers;
    for (const TensorInfo& tensor : published) layers.insert(owner_of(tensor.name));
    for (const TensorInfo& tensor : recipe_.rollout) {
      if (has(tensor.name) || !layers.contains(owner_of(tensor.name))) continue;
      throw SchemaMismatch(concat("the weights lack tensor ", quote(tensor.name), ", which ",
                                  recipe_.folder, " has beside others of its layer"));
    }
    return;
  }
  for (const auto& [name, layer] : model_->layers) {
    const TensorInfo tied = {name, DType::kBF16, {1, 1}};
    if (layer.is_tied && choose_scheme(tied) != nullptr)
      refuse(tied, concat("is tied to another, but the recipe quantises it; add its layer to ",
                          recipe_.skip_list()));
  }
  for (const Scheme& scheme : recipe_.schemes()) {
    const std::string ending = scheme.scales_name("");
    const auto is_of_scheme = [&](const TensorInfo& scales) {
      if (!scales.name.ends_with(ending)) return false;
      TensorInfo weights = {scales.name.substr(0, scales.name.size() - ending.size())};
      weights.shape = scales.shape;
      // An expert's matrix may have got its scheme as a part of fused experts.
      const TensorInfo fused = {
          owner_of(owner_of(owner_of(weights.name))) + ".down_proj", {}, {1, 1, 1}};
      return choose_scheme(weights) == &scheme || choose_scheme(fused) == &scheme;
    };
    if (std::ranges::none_of(published, is_of_scheme))
      throw InvalidArgument(concat("the recipe's ", scheme.name, " applies to none of the layers"));
  }
}

}  // namespace weightpulse
