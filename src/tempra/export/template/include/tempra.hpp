// tempra.h for C++20: objects that free themselves, spans, exceptions and futures.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <future>
#include <memory>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "tempra.h"

namespace tempra {

class Error : public std::runtime_error {
  public:
    Error(TempraStatus status, const std::string &message)
        : std::runtime_error(message), status(status) {}

    TempraStatus status;
};

namespace detail {

template <class Function, class... Arguments> void call(Function function, Arguments... arguments) {
    TempraError error;
    if (function(arguments..., &error) != TEMPRA_OK) throw Error(error.status, error.message);
}

} // namespace detail

template <class T> constexpr TempraType type_of() {
    constexpr bool is_signed = std::is_signed_v<T>;
    if constexpr (std::is_same_v<T, float>) return TEMPRA_TYPE_FLOAT32;
    else if constexpr (std::is_same_v<T, double>) return TEMPRA_TYPE_FLOAT64;
    else if constexpr (std::is_same_v<T, bool>) return TEMPRA_TYPE_BOOL;
    else {
        static_assert(std::is_integral_v<T>, "give other types as bytes, with their TempraType");
        if (sizeof(T) == 1) return is_signed ? TEMPRA_TYPE_INT8 : TEMPRA_TYPE_UINT8;
        if (sizeof(T) == 2) return is_signed ? TEMPRA_TYPE_INT16 : TEMPRA_TYPE_UINT16;
        if (sizeof(T) == 4) return is_signed ? TEMPRA_TYPE_INT32 : TEMPRA_TYPE_UINT32;
        return is_signed ? TEMPRA_TYPE_INT64 : TEMPRA_TYPE_UINT64;
    }
}

// An input or an output, by index or by name.
using Key = std::variant<int, std::string>;

// Elements that stay where they are: a vector, an array or a span, but not a temporary vector.
template <class R>
concept Elements = std::ranges::contiguous_range<R> && std::ranges::borrowed_range<R>;

// An output. It owns nothing, and is valid until its context's next run.
class View {
  public:
    explicit View(TempraView view)
        : view_(view), shape_(view.shape, view.shape + std::max(view.rank, 0)) {}

    TempraType type() const { return view_.type; }
    const std::vector<int64_t> &shape() const { return shape_; }
    int64_t size_bytes() const { return view_.bytes; }

    std::span<const std::byte> bytes() const {
        auto *start = static_cast<const std::byte *>(view_.data);
        return {start, start ? static_cast<size_t>(view_.bytes) : 0};
    }

    template <class T> std::span<const T> as() const {
        if (type_of<T>() != type()) {
            throw Error(TEMPRA_ERROR_INPUT, std::string("the output is ") +
                                                tempra_type_name(type()) + ", not " +
                                                tempra_type_name(type_of<T>()));
        }
        return {static_cast<const T *>(view_.data), bytes().size() / sizeof(T)};
    }

  private:
    TempraView view_;
    std::vector<int64_t> shape_;
};

// It may be copied, and used from any number of threads.
class Engine {
  public:
    Engine(const TempraModel *model, const std::filesystem::path &weights,
           const TempraOptions &options = {}) {
        TempraEngine *engine;
        detail::call(tempra_open, model, weights.c_str(), &options, &engine);
        engine_.reset(engine, tempra_close);
    }

    TempraEngine *get() const { return engine_.get(); }
    std::string_view device() const { return tempra_device(get()); }
    std::string_view target() const { return tempra_target(get()); }
    std::span<const TempraPort> inputs() const { return ports(tempra_input, tempra_input_count); }
    std::span<const TempraPort> outputs() const {
        return ports(tempra_output, tempra_output_count);
    }
    int input_index(const Key &key) const { return index(tempra_find_input, key); }
    int output_index(const Key &key) const { return index(tempra_find_output, key); }

    TempraSummary summary(int profile = 0) const {
        TempraSummary summary;
        detail::call(tempra_summarize, get(), profile, &summary);
        return summary;
    }

  private:
    std::span<const TempraPort> ports(auto port, auto count) const {
        return {port(get(), 0), static_cast<size_t>(count(get()))};
    }

    int index(auto find, const Key &key) const {
        if (auto *number = std::get_if<int>(&key)) return *number;
        int32_t found;
        detail::call(find, get(), std::get<std::string>(key).c_str(), &found);
        return found;
    }

    std::shared_ptr<TempraEngine> engine_;
};

// A decoder's cache, or the like. It is for one thread at a time, and keeps its engine alive.
class State {
  public:
    explicit State(const Engine &engine, int64_t capacity = 0) {
        TempraState *state;
        detail::call(tempra_create_state, engine.get(), capacity, &state);
        state_.reset(state);
    }

    TempraState *get() const { return state_.get(); }
    int64_t length() const { return tempra_state_length(get()); }
    void reset() { tempra_reset_state(get()); }
    void truncate(int64_t length) { detail::call(tempra_truncate_state, get(), length); }

    [[nodiscard]] State copy() const {
        TempraState *state;
        detail::call(tempra_copy_state, get(), &state);
        return State(state);
    }

  private:
    explicit State(TempraState *state) : state_(state) {}

    struct Destroy {
        void operator()(TempraState *state) const { tempra_destroy_state(state); }
    };
    std::unique_ptr<TempraState, Destroy> state_;
};

// For one thread at a time. It keeps its engine alive.
class Context {
  public:
    explicit Context(const Engine &engine) : engine_(engine) {
        TempraContext *context;
        detail::call(tempra_create_context, engine.get(), &context);
        context_.reset(context, tempra_destroy_context);
    }
    Context(Context &&) = default;
    Context &operator=(Context &&) = default;

    TempraContext *get() const { return context_.get(); }

    // The context keeps the address of the elements, so they must outlive its runs.
    template <Elements R>
    void set_input(const Key &key, R &&elements, const std::vector<int64_t> &shape) {
        auto bytes = std::as_bytes(std::span(elements));
        set_input(key, type_of<std::ranges::range_value_t<R>>(), bytes, shape);
    }

    void set_input(const Key &key, TempraType type, std::span<const std::byte> bytes,
                   const std::vector<int64_t> &shape) {
        double needed = tempra_type_bytes(type);
        for (int64_t size : shape) needed *= static_cast<double>(size);
        if (needed != static_cast<double>(bytes.size())) {
            throw Error(TEMPRA_ERROR_SHAPE, "the input's shape does not describe its " +
                                                std::to_string(bytes.size()) + " bytes");
        }
        detail::call(tempra_set_input, get(), engine_.input_index(key), type, bytes.data(),
                     shape.data(), static_cast<int32_t>(shape.size()));
    }

    // A span of std::byte suits an output of any type.
    template <Elements R> void set_output(const Key &key, R &&elements) {
        using T = std::ranges::range_value_t<R>;
        int index = engine_.output_index(key);
        if constexpr (!std::is_same_v<T, std::byte>) {
            if (auto *port = tempra_output(engine_.get(), index)) {
                View({nullptr, port->type, 0, nullptr, 0}).as<T>(); // throws if the types differ
            }
        }
        auto bytes = std::as_writable_bytes(std::span(elements));
        detail::call(tempra_set_output, get(), index, bytes.data(),
                     static_cast<int64_t>(bytes.size()));
    }

    // Later runs read and update the state, which the context keeps alive.
    void set_state(State &state) { detail::call(tempra_set_state, get(), state.get()); }
    void unset_state() { detail::call(tempra_set_state, get(), nullptr); }

    void run() { detail::call(tempra_run, get()); }
    void enqueue(void *stream) { detail::call(tempra_enqueue, get(), stream); }
    void synchronize() { detail::call(tempra_synchronize, get()); }

    // Run on another thread. Leave the context and its tensors alone until the future is ready.
    [[nodiscard]] std::future<void> run_async() {
        return std::async(std::launch::async,
                          [context = context_] { detail::call(tempra_run, context.get()); });
    }

    View output(const Key &key) const { return view(tempra_get_output, key); }
    View infer_output(const Key &key) { return view(tempra_infer_output, key); }

  private:
    View view(auto function, const Key &key) const {
        TempraView view;
        detail::call(function, get(), engine_.output_index(key), &view);
        return View(view);
    }

    Engine engine_;
    std::shared_ptr<TempraContext> context_;
};

} // namespace tempra
