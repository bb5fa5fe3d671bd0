// Type traits with which `signature.rs` checks a launch's arguments against its kernel's parameters, at compile time.

struct TensorMap;

namespace signature {

template <class... Parameter> struct Parameters {
    static constexpr int COUNT = sizeof...(Parameter);
};
template <class... Parameter> Parameters<Parameter...> parameters(void (*kernel)(Parameter...));

// The type of the parameter at INDEX, or `Missing` past the last.
enum Missing {};
template <int INDEX, class List> struct Nth {
    using type = Missing;
};
template <int INDEX, class First, class... Rest> struct Nth<INDEX, Parameters<First, Rest...>>
    : Nth<INDEX - 1, Parameters<Rest...>> {};
template <class First, class... Rest> struct Nth<0, Parameters<First, Rest...>> {
    using type = First;
};

template <class T, class Other> constexpr bool IS = false;
template <class T> constexpr bool IS<T, T> = true;

// Whether a parameter of type T takes each `ArgumentKind`.
template <class T> constexpr bool TAKES_TENSOR = false;
template <class T> constexpr bool TAKES_TENSOR<T*> = true;
template <class T> constexpr bool TAKES_TENSOR<Matrix<T>> = true;
template <class T> constexpr bool TAKES_TENSOR_MAP = IS<T, TensorMap>;
template <class T> constexpr bool TAKES_INTEGER =
    IS<T, int> || IS<T, unsigned> || IS<T, long long> || IS<T, unsigned long long>;
template <class T> constexpr bool TAKES_FLOAT = IS<T, float>;
template <class T, int SIZE, int ALIGNMENT> constexpr bool TAKES_STRUCT =
    __is_class(T) && !TAKES_TENSOR<T> && !TAKES_TENSOR_MAP<T> && sizeof(T) == SIZE && alignof(T) == ALIGNMENT;

}  // namespace signature
